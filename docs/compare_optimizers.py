"""The comparison in benchmarks.md, as Markdown."""

import optexplore as ox

schedule = ox.Cosine(warmup=0.1)
configs = [ox.SGD(momentum=0.9), ox.RMSprop(), ox.AdamW(), ox.Lion(), ox.LAMB(), ox.Muon()]
for task in ("digits-mlp", "text-transformer"):
    result = ox.compare(
        task, [config.replace(schedule=schedule) for config in configs], 10, 200, 4, progress=False
    )
    print(f"**`{task}`.** {result.verdict} The target is {result.target:.3g}.\n")
    print("| Optimizer | Validation loss | Best rate ", end="")
    print("| Steps to target | Seconds | State, MB |")
    print("|---" * 6 + "|")
    for row in result.table.itertuples():
        loss = f"{row.valid_loss:.3f} ± {row.high - row.valid_loss:.3f}"
        costs = (
            f"{row.steps_to_target:.0f}",
            f"{row.seconds_to_target:.2g}",
            f"{row.memory_mb:.2f}",
        )
        cells = (row.optimizer, loss, f"{row.lr:.2g}", *costs)
        print(f"| {' | '.join(cells)} |".replace("nan", "–"))
    print("", *result.warnings, sep="\n", flush=True)
