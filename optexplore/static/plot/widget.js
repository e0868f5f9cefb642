// The browser half of the plot widget. It draws the model's `figure`, which seldom changes, and its
// newest `frame`.

// The bytes of plotly.js, or null if the plot is `removed` before they come. A widget manager that
// started after the kernel did may never have heard of the widget that carries them. Then we ask.
async function plotlySource(model, removed) {
  try {
    const carried = (await model.widget_manager.get_model(model.get("library"))).get("source");
    if (carried?.byteLength) return carried;
  } catch {}
  return new Promise((resolve) => {
    removed.then(() => resolve(null));
    model.on("msg:custom", (message, buffers) => message === "library" && resolve(buffers[0]));
    model.send({ event: "library", values: [] });
  });
}

async function runPlotly(source) {
  // Where the page has RequireJS, parts of plotly.js would register with it and go missing.
  const url = URL.createObjectURL(new Blob(["var define;", source], { type: "text/javascript" }));
  const theirs = globalThis.Plotly;
  await import(url);
  URL.revokeObjectURL(url);
  const ours = globalThis.Plotly;
  if (theirs) globalThis.Plotly = theirs;
  return ours;
}

// plotly.js comes from the kernel, once per page, so nothing is fetched from the network. The
// result is null if the plot that was fetching it for the page has been removed.
function loadPlotly(model, removed) {
  globalThis.optexplorePlotly ??= (async () => {
    let Plotly = null;
    try {
      const source = await plotlySource(model, removed);
      return (Plotly = source && (await runPlotly(source)));
    } finally {
      if (!Plotly) delete globalThis.optexplorePlotly; // let the next plot try again
    }
  })();
  return globalThis.optexplorePlotly;
}

// Arrays arrive as {f4: bytes, shape}. The result is a fresh copy, which plotly is free to change.
function decode(value) {
  if (Array.isArray(value)) return value.map(decode);
  if (value === null || typeof value !== "object") return value;
  if (value.f4 && value.shape) {
    const { buffer, byteOffset, byteLength } = value.f4;
    const numbers = new Float32Array(buffer.slice(byteOffset, byteOffset + byteLength));
    if (value.shape.length < 2) return numbers;
    const [rows, width] = value.shape;
    return Array.from({ length: rows }, (_, i) => numbers.subarray(i * width, (i + 1) * width));
  }
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, decode(item)]));
}

function themed(layout, element) {
  const style = getComputedStyle(element);
  const read = (name, fallback) => style.getPropertyValue(name).trim() || fallback;
  const ink = read("--jp-ui-font-color1", "#333");
  const paper = read("--jp-layout-color1", "#fff");
  const grid = "rgba(128,128,128,0.18)";
  const clear = "rgba(0,0,0,0)";
  for (const key of Object.keys(layout).filter((name) => /^[xy]axis\d*$/.test(name))) {
    layout[key] = { gridcolor: grid, linecolor: grid, ...layout[key] };
  }
  return {
    paper_bgcolor: clear,
    plot_bgcolor: clear,
    font: { color: ink, size: 12, family: read("--jp-ui-font-family", "sans-serif") },
    hoverlabel: { bgcolor: paper, font: { color: ink } },
    modebar: { bgcolor: clear, color: "#999", activecolor: ink },
    ...layout,
  };
}

function render({ model, el }) {
  const [graph, canvas] = [element("div", { className: "ox-graph" }), element("canvas", {})];
  const send = (event, ...values) => model.send({ event, values });
  let Plotly, remove;
  const removed = new Promise((resolve) => (remove = resolve));
  let [figure, sent, frame, clock] = [null, {}, {}, null]; // `frame` is `sent`, after the page's own moves
  let [shownLayout, changes] = [{}, null];
  let [dirty, replot, busy, gone] = [false, true, false, false];
  const race = (el.oxRace = followMoves(model, el, () => sent));
  const view = { frame: () => frame, step: () => clock?.step ?? Infinity, moveStart: race.moveStart };
  const player = makePlayer(view.frame);
  el.classList.add("ox-plot");
  el.setAttribute("role", "figure");
  el.setAttribute("aria-label", model.get("label"));
  el.append(graph, canvas, player.panel, player.bar);
  const frameArrived = watchPointer(el, graph, view, send);
  el.oxPicture = (scale) => pictureOf(Plotly, graph, canvas, scale);
  const saveImage = async () => download(await el.oxPicture(2));

  function repaint() {
    if (!graph._fullLayout) return;
    if (changes !== clock?.changes) newFrame();
    player.update();
    el.oxTags = paint(canvas, graph, frame, view.step(), player.asked());
    player.dodge(graph);
  }

  function newFrame() {
    changes = clock?.changes;
    frame = withChanges(sent, changes, shownLayout);
    el.oxFrame = frame; // what is on screen, for tests and the console
    el.dataset.seq = Number(el.dataset.seq ?? 0) + 1;
  }

  function joinClock(name) {
    clock?.views.delete(repaint);
    clock = name ? clockNamed(name) : null;
    clock?.views.add(repaint);
  }

  function zoomed(change) {
    repaint();
    const { xaxis, yaxis } = graph._fullLayout;
    const keys = Object.keys(change).filter((key) => /^[xy]axis\.(auto)?range/.test(key));
    // A drag reports each end of a range, and a reset reports the range whole.
    const dragged = keys.some((key) => key.endsWith("]"));
    if (keys.length) send("zoom", dragged ? [xaxis.range, yaxis.range] : null);
  }

  async function draw() {
    const before = sent;
    sent = decode(model.get("frame"));
    figure ??= decode(model.get("figure"));
    joinClock(sent.clock);
    const ahead = race.arrived();
    if (replot || before.traces || sent.traces || !before.player !== !sent.player) {
      replot = false;
      shownLayout = figure.layout;
      const layout = { ...structuredClone(figure.layout), ...sent.layout };
      const size = { width: el.clientWidth, height: el.clientHeight - (sent.player ? 30 : 0) };
      const data = [...figure.data, ...(sent.traces ?? [])];
      const camera = { name: "Save image", icon: Plotly.Icons.camera, click: saveImage };
      const tools = layout.scene ? ["resetCameraDefault3d"] : ["zoom2d", "pan2d", "resetScale2d"];
      const quiet = { displaylogo: false, showTips: false, doubleClick: "reset" };
      const options = { ...quiet, modeBarButtons: [[camera, ...tools]] };
      await Plotly.react(graph, data, { ...themed(layout, el), ...size }, options);
      canvas.style.height = `${size.height}px`;
      if (!("ready" in el.dataset)) {
        graph.on("plotly_relayout", zoomed).on("plotly_relayouting", repaint);
        graph.on("plotly_click", ({ points }) => send("pick", points[0].customdata ?? null));
      }
    }
    newFrame();
    for (const each of ahead && clock ? clock.views : [repaint]) each();
    el.dataset.ready = "";
  }

  // However many frames arrive while one is being drawn, only the newest is drawn next.
  async function refresh(whole) {
    dirty = true;
    replot ||= whole;
    if (busy) return;
    busy = true;
    try {
      while (!Plotly && !gone) Plotly = await loadPlotly(model, removed);
      while (dirty && !gone && el.clientWidth > 20 && el.clientHeight > 20) {
        await pauseInMoves(clock);
        if (gone) break;
        dirty = false;
        await draw();
        await new Promise(requestAnimationFrame);
      }
    } finally {
      busy = false;
    }
  }

  model.on("change:frame", () => {
    refresh(false);
    frameArrived();
  });
  model.on("change:answered", () => race.moves.size && refresh(false));
  const showNotice = () => el.setAttribute("data-notice", model.get("notice") ?? "");
  model.on("change:notice", showNotice);
  showNotice();
  model.on("change:figure", () => {
    figure = null;
    refresh(true);
  });
  keepListening(model);
  const size = new ResizeObserver(() => refresh(true));
  const theme = new MutationObserver(() => refresh(true));
  size.observe(el);
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-jp-theme-name"] });
  // Lab swaps the theme's stylesheet in after it sets those attributes.
  const restyled = (event) => event.target.rel === "stylesheet" && refresh(true);
  document.addEventListener("load", restyled, true);
  return () => {
    gone = true;
    remove();
    player.pause();
    race.stop();
    joinClock(null);
    size.disconnect();
    theme.disconnect();
    document.removeEventListener("load", restyled, true);
    Plotly?.purge(graph);
  };
}

export default { render };
