// The controls of an exported race, where no kernel is there to make widgets. They make the same
// moves as the playground's do (plot/race.js).

// As `results_of` words it in dashboards/playground.ipynb.
function resultOf({ lost, reached, loss }) {
  if (lost !== null) return `diverged at ${lost.toLocaleString("en")}`;
  return reached === null ? `ends at ${lossText(loss.at(-1))}` : `arrives at ${reached.toLocaleString("en")}`;
}

function sliderFor(input, race) {
  const [stops, value] = [Object.values(input.stops), valueOf(input, race.moves)];
  if (!stops.includes(input.value)) stops.push(input.value);
  stops.sort((a, b) => (a ?? -Infinity) - (b ?? -Infinity));
  const text = (number) => (number && Math.abs(number) < 1e-4 ? number.toExponential() : String(number ?? "off"));
  const shown = element("b", {});
  const slider = element("input", { type: "range", max: stops.length - 1, ariaLabel: input.title });
  const show = () => (shown.textContent = slider.ariaValueText = text(stops[slider.value]));
  slider.value = stops.indexOf(value);
  slider.oninput = () => (show(), race.move(input.id, stops[slider.value]));
  show();
  return element("label", {}, input.title, shown, slider);
}

// The loss plot's figure with its axis fitted to new paths, as by `loss_curves` in
// plots/landscapes.ipynb. A log axis cannot show a loss below the minimum that it counts from.
function refitted(figure, paths) {
  const { yaxis, meta } = figure.layout;
  const least = (low, loss) => (loss < low ? loss : low);
  const lowest = paths.reduce((low, { loss }) => loss.reduce(least, low), Infinity) - meta.bottom;
  const top = Math.max(...paths.map(({ loss }) => loss[0])) - meta.bottom;
  const fitted = { ...yaxis, tickvals: undefined, tickformat: "", nticks: 7 };
  if (yaxis.type === "log" && lowest > -1e-6 * (1 + Math.abs(meta.bottom))) {
    const high = Math.ceil(Math.log10(Math.max(top, 1e-9))) + 1;
    fitted.range = [Math.max(high - 12, 2 * Math.floor(Math.log10(Math.max(lowest, 1e-300)) / 2)), high];
  } else {
    const reach = 10 ** Math.ceil(Math.log10(Math.abs(top) + 1));
    Object.assign(fitted, { type: "linear", range: [Math.max(Math.floor(lowest), -10 * reach), Math.ceil(top) + 1] });
  }
  return { ...figure, layout: { ...figure.layout, yaxis: fitted, uirevision: String(fitted.range) } };
}

function addRaceControls(map, curves, ...others) {
  const [frame, figure, race] = [decode(map.model.get("frame")), curves.model.get("figure"), map.el.oxRace];
  const { program, paths, results } = frame;
  const clock = clockNamed(frame.clock);
  const isFixed = (index) => !program?.racers[index];
  const picks = paths.map((path, index) => {
    const pick = element("button", { className: "ox-pick", onclick: () => choose(index) });
    pick.append(element("span", {}), element("span", {}));
    pick.style.borderColor = path.line.color;
    return pick;
  });
  const [own, shared] = [element("div", {}), element("div", {})];
  let [chosen, shown, resting] = [paths.findIndex((path) => path.name === frame.arrows?.name), undefined, null];

  function choose(index) {
    chosen = index;
    showSliders();
    race.choose(index);
  }

  function showSliders() {
    picks.forEach((pick, index) => (pick.ariaPressed = index === chosen));
    if (!program) return;
    const inputs = program.racers[chosen]?.inputs.filter((input) => input.id) ?? [];
    const sliders = (rare) => inputs.filter((input) => input.rare === rare).map((input) => sliderFor(input, race));
    const more = element("details", {}, element("summary", {}, "More options"), ...sliders(true));
    own.style.setProperty("--ox-accent", paths[chosen]?.line.color ?? "");
    own.replaceChildren(...sliders(false), more.children.length > 1 ? more : "");
    const hint = element("p", {}, "Choose an optimizer to get its sliders, and drag the ring to move the start.");
    shared.replaceChildren(sliderFor(program.noise, race), hint, element("button", { onclick: reset }, "Reset"));
  }

  function reset() {
    race.moves.clear();
    showSliders();
    race.redraw();
  }

  // The loss plot's axis waits for a pause, since plotly takes more than a frame to change it.
  function showResults() {
    if (shown === (clock.changes?.paths ?? paths)) return;
    shown = clock.changes?.paths ?? paths;
    shown.forEach((path, index) => {
      picks[index].title = picks[index].firstChild.textContent = path.name;
      picks[index].lastChild.textContent = path.gradients ? resultOf(path) : results[index];
      if (isFixed(index)) picks[index].lastChild.prepend("fixed · ");
    });
    const moved = shown.some((path) => path.gradients || path.faint);
    for (const { model } of others) model.set("notice", moved ? "This is of the race as it was saved." : "");
    clearTimeout(resting);
    resting = setTimeout(() => curves.model.set("figure", moved ? refitted(figure, shown) : figure), 200);
  }

  const fixed = paths.filter((_, index) => isFixed(index)).map(({ name }) => name);
  const why = program
    ? `Fixed, since only Python can run them: ${fixed.join("; ")}. A fixed path stays as it was saved, and fades when the start or the noise changes.`
    : "Every path is fixed, since only Python can compute this surface.";
  const list = element("div", {}, ...picks, fixed.length ? element("p", {}, why) : "");
  document.body.classList.add("ox-race");
  curves.el.after(element("aside", {}, list, own, shared));
  clock.views.add(showResults);
  showSliders();
  showResults();
}
