// Drawing on the canvas above a plot. Moving paths go here because plotly would repaint the whole
// contour under them. The files in this folder are joined into one module (widgets/plot.ipynb).

const DASHES = { solid: [], dash: [8, 5], dot: [2, 4], dashdot: [8, 4, 2, 4] };
const ARROWS = { "−gradient": "#777777", "−momentum": "#8877DD", update: "#DD3355" };

// From data to pixels within the plot area. Far-off points are pulled in, since a canvas drops a
// line with huge coordinates.
function toPixels(graph) {
  const { xaxis, yaxis } = graph._fullLayout;
  const near = (pixels) => Math.max(-1e5, Math.min(1e5, pixels));
  return (x, y) => [near(xaxis.c2p(x)), near(yaxis.c2p(y))];
}

// A path's step at a point is its index, unless the path has been thinned.
const stepOf = (path, index) => path.step?.[index] ?? index;

// How many of a path's points are finite and no later than `step`.
function shownLength(path, step) {
  let count = 0;
  while (count < path.x.length && stepOf(path, count) <= step) {
    if (!Number.isFinite(path.x[count] + path.y[count])) break;
    count++;
  }
  return count;
}

function dot(pen, point, radius, fill, edge) {
  pen.beginPath();
  pen.arc(...point, radius, 0, 2 * Math.PI);
  Object.assign(pen, { fillStyle: fill, strokeStyle: edge, lineWidth: 2 });
  pen.fill();
  pen.stroke();
}

// Stroking is the slowest part of a frame, and goes by the number of corners. So a point is left out
// if the line stays within a third of a pixel of it (the Douglas-Peucker algorithm).
function corners(points) {
  const kept = points.map((_, i) => i === 0 || i === points.length - 1);
  const spans = points.length ? [[0, points.length - 1]] : [];
  while (spans.length) {
    const [first, last] = spans.pop();
    const [[x, y], [endX, endY]] = [points[first], points[last]];
    const [dx, dy] = [endX - x, endY - y];
    let [furthest, most] = [-1, 0.1];
    for (let i = first + 1; i < last; i++) {
      const a = points[i][0] - x, b = points[i][1] - y;
      const along = Math.max(0, Math.min(1, (a * dx + b * dy) / (dx * dx + dy * dy) || 0));
      const square = (a - along * dx) ** 2 + (b - along * dy) ** 2;
      if (square > most) (furthest = i), (most = square);
    }
    if (furthest < 0) continue;
    kept[furthest] = true;
    spans.push([first, furthest], [furthest, last]);
  }
  return points.filter((_, i) => kept[i]);
}

// Over a map, a white halo keeps any colour visible on any ground.
function paintPath(pen, path, place, count, halo) {
  const line = new Path2D();
  for (let from = 0; from < count; from += 64) {  // in pieces, since a zigzag takes quadratic time
    const piece = Array.from({ length: Math.min(65, count - from) }, (_, i) => place(path.x[from + i], path.y[from + i]));
    for (const [left, top] of corners(piece)) line.lineTo(left, top);
  }
  Object.assign(pen, { lineJoin: "bevel", globalAlpha: path.faint ? 0.45 : 1 });
  if (halo) {
    Object.assign(pen, { strokeStyle: "rgba(255,255,255,0.85)", lineWidth: path.line.width + 2.5 });
    pen.stroke(line);
  }
  Object.assign(pen, { strokeStyle: path.line.color, lineWidth: path.line.width });
  pen.setLineDash(DASHES[path.line.dash] ?? []);
  pen.stroke(line);
  pen.setLineDash([]);
  pen.globalAlpha = 1;
}

// The three vectors have different units, so each shows only its direction. The numbers are in the
// player's readout.
function paintArrows(pen, arrows, place, index) {
  const [x, y] = [arrows.x[index], arrows.y[index]];
  const from = place(x, y);
  Object.entries(ARROWS).forEach(([name, colour], rank) => {
    const [dx, dy] = arrows[name]?.[index] ?? [0, 0];
    if (!Number.isFinite(x + dx + dy) || (!dx && !dy)) return;
    const [origin, unit] = [place(0, 0), place(1, 1)];
    pen.save();
    pen.translate(...from);
    pen.rotate(Math.atan2(dy * (unit[1] - origin[1]), dx * (unit[0] - origin[0])));
    const length = 66 - 14 * rank;
    const arrow = new Path2D(`M0 -1.3H${length - 10}V-5L${length} 0l-10 5V1.3H0z`);
    Object.assign(pen, { strokeStyle: "white", fillStyle: colour, lineWidth: 2 });
    pen.stroke(arrow);
    pen.fill(arrow);
    pen.restore();
  });
}

// Returns the names that it wrote, each with its box.
function paint(canvas, graph, frame, step, withArrows) {
  const { xaxis, yaxis, width, height, font } = graph._fullLayout;
  const wanted = Boolean(xaxis && (frame.paths?.length || frame.rings || frame.handles));
  const scale = window.devicePixelRatio || 1;
  const pixels = wanted ? [width, height].map((length) => Math.floor(length * scale)) : [0, 0];
  if (canvas.width !== pixels[0] || canvas.height !== pixels[1]) [canvas.width, canvas.height] = pixels;
  if (!wanted) return [];
  const [pen, place] = [canvas.getContext("2d"), toPixels(graph)];
  const size = [xaxis._length, yaxis._length];
  pen.setTransform(scale, 0, 0, scale, 0, 0);
  pen.clearRect(0, 0, width, height);
  pen.translate(xaxis._offset, yaxis._offset);
  pen.save();
  pen.beginPath();
  pen.rect(-1, -2, size[0] + 2, size[1] + 4);
  pen.clip();
  const shown = (frame.paths ?? []).map((path) => ({ path, count: shownLength(path, step) }));
  for (const { path, count } of shown) paintPath(pen, path, place, count, frame.map);
  const index = withArrows && frame.arrows ? shownLength(frame.arrows, step) - 1 : -1;
  if (index >= 0 && step < Infinity) paintArrows(pen, frame.arrows, place, index);
  pen.restore();
  const inside = ([a, b]) => a >= -2 && a <= size[0] + 2 && b >= -2 && b <= size[1] + 2;
  const ends = endsOf(shown, place, inside, step, frame.race);
  const starts = (frame.starts ?? []).map((point) => place(...point)).filter(inside);
  for (const point of (frame.rings ?? []).map((at) => place(...at)).filter(inside)) {
    dot(pen, point, 9, "transparent", "#222");
  }
  for (const end of ends) dot(pen, end.point, frame.map ? 6 : 4.5, end.colour, "white");
  const handles = (frame.handles ?? []).map((point) => place(...point)).filter(inside);
  for (const point of [...starts, ...handles]) dot(pen, point, 6, "white", "#222");
  const tags = [...(frame.named ? ends : []), ...starts.map((point) => ({ point, words: "start" }))];
  const inked = shown.flatMap(({ path, count }) =>
    Array.from({ length: Math.min(count, 60) }, (_, i) => Math.floor((i * count) / Math.min(count, 60))).map((i) =>
      place(path.x[i], path.y[i]),
    ),
  );
  return paintTags(pen, tags, size, font.family, inked);
}

// plotly's own export knows nothing of the canvas, so we lay one picture over the other.
async function pictureOf(Plotly, graph, canvas, scale) {
  const { width, height, hoverlabel } = graph._fullLayout;
  const under = new Image();
  under.src = await Plotly.toImage(graph, { format: "png", width, height, scale });
  await under.decode();
  const sheet = element("canvas", { width: scale * width, height: scale * height });
  const pen = sheet.getContext("2d");
  pen.fillStyle = hoverlabel.bgcolor;
  pen.fillRect(0, 0, sheet.width, sheet.height);
  for (const layer of [under, canvas]) if (layer.width) pen.drawImage(layer, 0, 0, sheet.width, sheet.height);
  return sheet;
}
