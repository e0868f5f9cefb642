// Running a race in the page, from the program in a frame (races/in_page.ipynb). The program's code
// is written by tracing.ipynb from a fixed table of operations, and holds no text of a user's.

const MATH = "const { sqrt, exp, log, sin, cos, tan, atan, sinh, cosh, tanh, abs, sign, pow, max, min } = Math";
const PAUSE = 100; // milliseconds without a move, before the kernel's frames are drawn
const compiledFunctions = new Map();

function compiled(source) {
  if (!compiledFunctions.has(source)) {
    compiledFunctions.set(source, new Function(`${MATH}, inf = Infinity, nan = NaN; return ${source}`)());
  }
  return compiledFunctions.get(source);
}

function unpacked(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < letters.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Float64Array(bytes.buffer);
}

// `moves` holds the values that the user has chosen, by the id of their slider, or as "start".
const valueOf = (input, moves) => (moves.has(input.id) ? moves.get(input.id) : input.value);
const isMoved = (input, moves) => valueOf(input, moves) !== input.value;

// An input's value at each step. Clipping that is off is clipping at infinity.
function curveOf(input, moves, steps) {
  if (!input.curve) return new Float64Array(steps).fill(valueOf(input, moves) ?? Infinity);
  if (!isMoved(input, moves)) return unpacked(input.curve);
  const [slope, change] = [unpacked(input.slope), valueOf(input, moves) - input.value];
  return unpacked(input.curve).map((value, t) => value + slope[t] * change);
}

// The step from which something holds to the end, or null.
function staysFrom(holds, steps) {
  let step = steps + 1;
  while (step > 0 && holds(step - 1)) step--;
  return step > steps ? null : step;
}

// One racer's path, as `walk` and `Race` give it in races/race.ipynb.
function walk(program, racer, moves) {
  const { steps, far, near, minima } = program;
  const [surface, step] = [compiled(program.surface), compiled(racer.step)];
  const [draws, noise] = [(program.unpackedDraws ??= unpacked(program.draws)), valueOf(program.noise, moves)];
  const curves = racer.inputs.map((input) => curveOf(input, moves, steps));
  const [x, y, loss] = [0, 1, 2].map(() => new Float64Array(steps + 1).fill(NaN));
  const [gradients, momenta] = [0, 1].map(() => new Float64Array(2 * steps).fill(NaN));
  const first = [...(moves.get("start") ?? program.start), ...compiled(racer.first)()];
  // The step's arguments are t, the gradient, the noise, the point and its state, and the inputs.
  const given = [0, 0, 0, 0, 0, ...first, ...curves.map(() => 0)];
  for (let t = 0; t <= steps; t++) {
    const ground = surface(given[5], given[6]);
    if (!Number.isFinite(ground[0])) break;
    x[t] = given[5];
    y[t] = given[6];
    loss[t] = ground[0];
    if (t === steps) break;
    given[0] = t + 1;
    for (let i = 0; i < 2; i++) {
      given[1 + i] = ground[1 + i];
      given[3 + i] = noise * draws[2 * t + i];
      gradients[2 * t + i] = given[1 + i] + given[3 + i];
    }
    for (let i = 0; i < curves.length; i++) given[5 + first.length + i] = curves[i][t];
    const after = step(...given);
    if (!(Math.abs(after[0] + 0 * ground[1]) + Math.abs(after[1] + 0 * ground[2]) < far)) break;
    for (let i = 0; i < first.length; i++) given[5 + i] = after[i];
    for (let i = 0; i < 2; i++) momenta[2 * t + i] = after[first.length + i];
  }
  const [lowest, highest] = program.bounds.map((bound) => bound * Math.max(1, Math.abs(loss[0])));
  const isLost = (t) => (Number.isNaN(loss[steps]) ? Number.isNaN(loss[t]) : loss[t] < lowest || loss[t] > highest);
  const isThere = (t) => minima.some(([a, b]) => Math.hypot(x[t] - a, y[t] - b) < near);
  return { x, y, loss, gradients, momenta, lost: staysFrom(isLost, steps), reached: staysFrom(isThere, steps) };
}

// What each step of a path is made of, as `arrows` gives it in plots/landscapes.ipynb.
function arrowsOf({ x, y, name, gradients, momenta }, racer, moves) {
  const knob = racer.inputs.find((input) => input.name === racer.momentum);
  const carries = (!racer.momentum || (knob && valueOf(knob, moves))) && Number.isFinite(momenta[0]);
  const vectors = (part) => Array.from({ length: x.length - 1 }, (_, t) => [part(t, 0), part(t, 1)]);
  const update = (t, i) => (i ? y[t + 1] - y[t] : x[t + 1] - x[t]);
  const pushes = carries ? momenta : gradients;
  const parts = {
    "−gradient": vectors((t, i) => -gradients[2 * t + i]),
    update: vectors(update),
    "step size": vectors((t, i) => Math.abs(update(t, i) / pushes[2 * t + i])),
  };
  if (carries) parts["−momentum"] = vectors((t, i) => -momenta[2 * t + i]);
  return { x: x.subarray(0, -1), y: y.subarray(0, -1), name, equations: racer.equations, ...parts };
}

// A name may hold a setting, as in "SGD lr=0.1".
function nameOf(racer, moves) {
  let name = racer.name;
  for (const input of racer.inputs.filter((each) => isMoved(each, moves))) {
    name = name.replace(new RegExp(` ${input.name}=[^, ]+`), ` ${input.name}=${valueOf(input, moves) ?? "off"}`);
  }
  return name;
}

// What `moves` change in a frame, or null if they change nothing. Only the racers that they touch
// are run again. One that needs Python keeps its old path, and fades.
function rerun(frame, moves, chosen) {
  const { program } = frame;
  if (!program) return null;
  const start = moves.get("start") ?? program.start;
  const everyone = String(start) !== String(program.start) || isMoved(program.noise, moves);
  const paths = frame.paths.map((path, index) => {
    const racer = program.racers[index];
    if (!everyone && !racer?.inputs.some((input) => isMoved(input, moves))) return path;
    return racer ? { ...path, ...walk(program, racer, moves), name: nameOf(racer, moves) } : { ...path, faint: true };
  });
  const first = frame.paths.findIndex((path) => path.name === frame.arrows?.name);
  const index = chosen ?? first;
  if (index === first && !everyone && paths.every((path, i) => path === frame.paths[i])) return null;
  const [racer, path] = [program.racers[index], paths[index]];
  let arrows = index === first && path === frame.paths[index] ? frame.arrows : null;
  if (racer) arrows ??= arrowsOf(path.gradients ? path : { ...path, ...walk(program, racer, moves) }, racer, moves);
  return { paths, arrows, starts: [start], handles: [start] };
}

// A map's or a loss plot's frame, with the changes that `rerun` has made.
function withChanges(frame, changes, layout) {
  if (!changes || !frame.paths) return frame;
  if (frame.map) return { ...frame, ...changes };
  const least = layout.yaxis.type === "log" ? 10 ** (layout.yaxis.range[1] - 12) : -Infinity;
  const paths = frame.paths.map((curve, index) => {
    const { name, faint, loss, gradients } = changes.paths[index] ?? {};
    if (!gradients) return { ...curve, faint };
    return { ...curve, name, y: loss.map((value) => Math.max(least, value - layout.meta.bottom)) };
  });
  return { ...frame, paths };
}

// While moves keep coming, the kernel's frames have nothing to add, and would only cost time.
async function pauseInMoves(clock) {
  while (clock?.movingUntil > performance.now()) await new Promise(requestAnimationFrame);
}

// Follows the sliders and the start of the frame that `sent` gives. A move is drawn at once, on
// every plot of the frame's clock, and stands until the kernel has answered that very value. So the
// kernel's pictures of earlier values, which arrive meanwhile, never pull the paths back.
function followMoves(model, el, sent) {
  const [moves, sliders] = [new Map(), new Map()];
  let [chosen, clock] = [null, null];

  function update() {
    if (sent().program) clock = clockNamed(sent().clock);
    if (!clock) return;
    clock.changes = rerun(sent(), moves, chosen);
    el.closest(".ox-dashboard")?.toggleAttribute("data-ahead", Boolean(clock.changes));
  }

  function redraw() {
    update();
    for (const repaint of clock?.views ?? []) repaint();
  }

  function move(id, value) {
    if (value === undefined) moves.delete(id);
    else moves.set(id, value);
    redraw();
    const whole = clock?.changes?.paths.every((path) => !path.faint);
    if (clock) clock.movingUntil = whole ? performance.now() + PAUSE : 0;
  }

  // Gives the start as the kernel will round it.
  function moveStart(point) {
    const { program } = sent();
    if (!program) return point;
    const start = point.map((at) => Number(at.toPrecision(4)));
    if (Number.isFinite(compiled(program.surface)(...start)[0])) move("start", start);
    else if (model.widget_manager) move("start", undefined);
    return start;
  }

  const inputs = ({ program }) => (program ? [program.noise, ...program.racers.flatMap((r) => r?.inputs ?? [])] : []);

  // ipywidgets names the view that a change came from, unless it came from the kernel.
  async function listen(id) {
    sliders.set(id, null);
    const slider = await model.widget_manager?.get_model(id).catch(() => null);
    const moved = (_, position, how) => {
      const input = inputs(sent()).find((each) => each.id === id);
      if (input && how?.updated_view) move(id, input.stops[position]);
    };
    slider?.on("change:value", moved);
    sliders.set(id, () => slider?.off("change:value", moved));
  }

  // Call this with each frame or answer. Returns whether the other plots must be painted again.
  function arrived() {
    const answered = model.get("answered") ?? {};
    for (const [id, value] of moves) if (id in answered && String(answered[id]) === String(value)) moves.delete(id);
    for (const { id } of inputs(sent())) if (id && !sliders.has(id)) listen(id);
    if (!sent().program) moves.clear();
    const wasAhead = clock?.changes;
    update();
    return Boolean(wasAhead || clock?.changes);
  }

  return {
    moves,
    move,
    moveStart,
    arrived,
    redraw,
    choose: (index) => ((chosen = index), redraw()),
    stop: () => sliders.forEach((stop) => stop?.()),
  };
}
