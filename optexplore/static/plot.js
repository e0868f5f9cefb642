// The browser half of the plot widget (dashboards/plot.ipynb). It draws the model's `figure`, which
// seldom changes, and its newest `frame`. Moving paths go on a canvas above the plot, because plotly
// would repaint the whole contour under them.

const DASHES = { solid: [], dash: [8, 5], dot: [2, 4], dashdot: [8, 4, 2, 4] };

// plotly.js comes from the kernel, once per page, so nothing is fetched from the network.
function loadPlotly(model) {
  globalThis.optexplorePlotly ??= (async () => {
    const carrier = await model.widget_manager.get_model(model.get("library"));
    const url = URL.createObjectURL(new Blob([carrier.get("source")], { type: "text/javascript" }));
    const theirs = globalThis.Plotly;
    await import(url);
    URL.revokeObjectURL(url);
    const ours = globalThis.Plotly;
    if (theirs) globalThis.Plotly = theirs;
    return ours;
  })().catch((error) => {
    delete globalThis.optexplorePlotly; // let the next plot try again
    throw error;
  });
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
    font: { color: ink, size: 11, family: read("--jp-ui-font-family", "sans-serif") },
    hoverlabel: { bgcolor: paper, font: { color: ink } },
    modebar: { bgcolor: clear, color: "#999", activecolor: ink },
    ...layout,
  };
}

function paintPath(pen, path, across, up) {
  // Far-off points are pulled in, since a canvas drops a line with huge coordinates.
  const near = (pixels) => Math.max(-1e5, Math.min(1e5, pixels));
  const points = [];
  for (let i = 0; i < path.x.length && Number.isFinite(path.x[i]); i++) {
    points.push([near(across.l2p(path.x[i])), near(up.l2p(path.y[i]))]);
  }
  if (!points.length) return;
  pen.strokeStyle = pen.fillStyle = path.line.color;
  pen.lineWidth = path.line.width;
  pen.lineJoin = "round";
  pen.setLineDash(DASHES[path.line.dash] ?? []);
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  pen.stroke();
  pen.setLineDash([]);
  pen.beginPath();
  pen.arc(...points.at(-1), 4.5, 0, 2 * Math.PI);
  pen.fill();
}

function paint(canvas, graph, frame, ink) {
  const { xaxis, yaxis, width, height } = graph._fullLayout;
  const scale = window.devicePixelRatio || 1;
  const paths = frame.paths ?? [];
  [canvas.width, canvas.height] = paths.length ? [width * scale, height * scale] : [0, 0];
  if (!paths.length) return;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.translate(xaxis._offset, yaxis._offset);
  pen.rect(0, 0, xaxis._length, yaxis._length);
  pen.clip();
  for (const path of paths) paintPath(pen, path, xaxis, yaxis);
  pen.beginPath();
  pen.arc(xaxis.l2p(paths[0].x[0]), yaxis.l2p(paths[0].y[0]), 6, 0, 2 * Math.PI);
  pen.strokeStyle = ink;
  pen.lineWidth = 2;
  pen.stroke();
}

// plotly reports only clicks on data points, and we want any place on the plot.
function reportClicks(element, graph, model) {
  let pressed = null;
  element.addEventListener("pointerdown", (event) => {
    const onPlot = event.button === 0 && event.target.classList.contains("nsewdrag");
    pressed = onPlot ? event : null;
    // plotly covers the page while the button is down, so the release arrives on the window.
    window.addEventListener("pointerup", release, { once: true, capture: true });
  });
  function release(event) {
    if (!pressed) return;
    if (Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY) > 4) return;
    const { xaxis, yaxis } = graph._fullLayout;
    const box = graph.getBoundingClientRect();
    const x = xaxis.p2c(event.clientX - box.left - xaxis._offset);
    const y = yaxis.p2c(event.clientY - box.top - yaxis._offset);
    model.send({ event: "click", x, y });
  }
}

function render({ model, el }) {
  const graph = document.createElement("div");
  const canvas = document.createElement("canvas");
  el.classList.add("ox-plot");
  el.setAttribute("role", "figure");
  el.setAttribute("aria-label", model.get("label"));
  el.append(graph, canvas);

  let Plotly;
  let [figure, frame] = [null, {}];
  let [dirty, replot, busy, gone] = [false, true, false, false];
  const repaint = () => paint(canvas, graph, frame, graph._fullLayout.font.color);

  async function draw() {
    const hadTraces = Boolean(frame.traces);
    frame = decode(model.get("frame"));
    figure ??= decode(model.get("figure"));
    if (replot || hadTraces || frame.traces) {
      replot = false;
      const layout = { ...structuredClone(figure.layout), ...frame.layout };
      const size = { width: el.clientWidth, height: el.clientHeight };
      const data = [...figure.data, ...(frame.traces ?? [])];
      const options = { displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]] };
      await Plotly.react(graph, data, { ...themed(layout, el), ...size }, options);
      if (!("ready" in el.dataset)) graph.on("plotly_relayout", repaint).on("plotly_relayouting", repaint);
    }
    repaint();
    el.oxFrame = frame; // what is on screen, for tests and the console
    el.dataset.seq = Number(el.dataset.seq ?? 0) + 1;
    el.dataset.ready = "";
  }

  // However many frames arrive while one is being drawn, only the newest is drawn next.
  async function refresh(whole) {
    dirty = true;
    replot ||= whole;
    if (busy) return;
    busy = true;
    try {
      Plotly ??= await loadPlotly(model);
      while (dirty && !gone && el.clientWidth > 20 && el.clientHeight > 20) {
        dirty = false;
        await draw();
        await new Promise(requestAnimationFrame);
      }
    } finally {
      busy = false;
    }
  }

  model.on("change:frame", () => refresh(false));
  model.on("change:figure", () => {
    figure = null;
    refresh(true);
  });
  const size = new ResizeObserver(() => refresh(true));
  const theme = new MutationObserver(() => refresh(true));
  size.observe(el);
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-jp-theme-name"] });
  // Lab swaps the theme's stylesheet in after it sets those attributes.
  const restyled = (event) => event.target.rel === "stylesheet" && refresh(true);
  document.addEventListener("load", restyled, true);
  reportClicks(el, graph, model);
  // How the kernel receives this tells it whether our messages get past a running cell. It waits,
  // because the subshell that would carry it starts a moment after the widget does.
  const greeting = setTimeout(() => model.send({ event: "shown" }), 1500);

  return () => {
    gone = true;
    clearTimeout(greeting);
    size.disconnect();
    theme.disconnect();
    document.removeEventListener("load", restyled, true);
    Plotly?.purge(graph);
  };
}

export default { render };
