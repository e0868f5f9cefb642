// Drawing on the canvas above a plot. Moving paths go here because plotly would repaint the whole
// contour under them. The files in this folder are joined into one module (dashboards/plot.ipynb).

const DASHES = { solid: [], dash: [8, 5], dot: [2, 4], dashdot: [8, 4, 2, 4] };
const ARROWS = { "−gradient": "#999999", "−momentum": "#56B4E9", update: "#EE6677" };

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

function circle(pen, point, radius) {
  pen.beginPath();
  pen.arc(...point, radius, 0, 2 * Math.PI);
}

function paintPath(pen, path, place, step) {
  const count = shownLength(path, step);
  if (!count) return;
  pen.strokeStyle = pen.fillStyle = path.line.color;
  pen.lineWidth = path.line.width;
  pen.lineJoin = "bevel";
  pen.setLineDash(DASHES[path.line.dash] ?? []);
  pen.beginPath();
  for (let i = 0; i < count; i++) pen.lineTo(...place(path.x[i], path.y[i]));
  pen.stroke();
  pen.setLineDash([]);
  circle(pen, place(path.x[count - 1], path.y[count - 1]), 4.5);
  pen.fill();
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
    pen.strokeStyle = pen.fillStyle = colour;
    pen.lineWidth = 2.5;
    pen.stroke(new Path2D(`M0 0H${length - 6}`));
    pen.fill(new Path2D(`M${length} 0l-10 -5v10z`));
    pen.restore();
  });
}

function paint(canvas, graph, frame, step) {
  const { xaxis, yaxis, width, height, font } = graph._fullLayout;
  const wanted = Boolean(xaxis && (frame.paths?.length || frame.rings || frame.handles));
  const scale = window.devicePixelRatio || 1;
  [canvas.width, canvas.height] = wanted ? [width * scale, height * scale] : [0, 0];
  if (!wanted) return;
  const [pen, place] = [canvas.getContext("2d"), toPixels(graph)];
  pen.scale(scale, scale);
  pen.translate(xaxis._offset, yaxis._offset);
  pen.rect(-5, -5, xaxis._length + 10, yaxis._length + 10);
  pen.clip();
  for (const path of frame.paths ?? []) paintPath(pen, path, place, step);
  const index = frame.arrows ? shownLength(frame.arrows, step) - 1 : -1;
  if (index >= 0 && step < Infinity) paintArrows(pen, frame.arrows, place, index);
  pen.strokeStyle = font.color;
  pen.lineWidth = 2;
  for (const point of [...(frame.rings ?? []), ...(frame.handles ?? [])]) {
    circle(pen, place(...point), 6);
    pen.stroke();
  }
}

// plotly's own export knows nothing of the canvas, so we lay one picture over the other.
async function downloadImage(Plotly, graph, canvas, frame) {
  const { width, height, font, hoverlabel } = graph._fullLayout;
  const under = new Image();
  under.src = await Plotly.toImage(graph, { format: "png", width, height, scale: 2 });
  await under.decode();
  const sheet = Object.assign(document.createElement("canvas"), { width: 2 * width, height: 2 * height });
  const pen = sheet.getContext("2d");
  pen.scale(2, 2);
  pen.fillStyle = hoverlabel.bgcolor;
  pen.fillRect(0, 0, width, height);
  pen.drawImage(under, 0, 0, width, height);
  if (canvas.width) pen.drawImage(canvas, 0, 0, width, height);
  pen.font = `bold 12px ${font.family}`;
  (frame.paths ?? []).forEach((path, row) => {
    pen.fillStyle = path.line.color;
    pen.fillText(path.name ?? "", 72, 38 + 16 * row);
  });
  const link = document.createElement("a");
  [link.download, link.href] = ["optexplore.png", sheet.toDataURL()];
  link.click();
}
