// Names at the ends of paths, placed so that none covers another.

const TAG_HEIGHT = 20;
const short = (number) => (Number.isFinite(number) ? String(Number(number.toPrecision(3))) : "–");
const lossText = (loss) => (loss && Math.abs(loss) < 1e-3 ? loss.toExponential(1) : String(Number(loss.toPrecision(2))));

// Each path's last point in view, with its name. In a race, that says who leads at the step shown.
function endsOf(shown, place, inside, step, race) {
  const ends = [];
  for (const { path, count } of shown.filter(({ path }) => !path.faint)) {
    let last = count - 1;
    while (last >= 0 && !inside(place(path.x[last], path.y[last]))) last--;
    if (last < 0) continue;
    const lost = (count < path.x.length && stepOf(path, count) <= step) || step >= (path.lost ?? NaN);
    const loss = race && !lost ? path.loss[count - 1] : Infinity;
    const state = lost ? "diverged" : last < count - 1 ? "off the map" : path.remark;
    const remark = state ?? (race ? lossText(loss) : "");
    const point = place(path.x[last], path.y[last]);
    ends.push({ point, colour: path.line.color, words: path.name, remark, loss });
  }
  const best = Math.min(...ends.map(({ loss }) => loss));
  const leaders = ends.filter(({ loss }) => loss === best && loss < Infinity);
  if (leaders.length < ends.length) for (const end of leaders) end.remark += " · leads";
  return ends;
}

const overlap = (a, b) =>
  Math.max(0, Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x)) *
  Math.max(0, Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y));

// The nearest box to a point that is in the plot, and covers the least.
function freeBox([left, top], width, size, taken, inked) {
  let best = { cost: Infinity };
  for (let rows = 0; rows < Math.min(14, best.cost); rows++) {
    for (const [across, down] of [[1, 1], [1, -1], [-1, 1], [-1, -1]]) {
      const reach = 7 + rows * (TAG_HEIGHT + 2);
      const x = Math.max(2, Math.min(size[0] - width - 2, across > 0 ? left + 8 : left - 8 - width));
      const y = Math.max(2, Math.min(size[1] - TAG_HEIGHT - 2, down > 0 ? top + reach : top - reach - TAG_HEIGHT));
      const box = { x, y, width, height: TAG_HEIGHT };
      let hidden = 0;
      for (const at of inked) hidden += at[0] > x && at[0] < x + width && at[1] > y && at[1] < y + TAG_HEIGHT;
      const cost = rows + Math.min(4, hidden / 2) + taken.reduce((sum, other) => sum + overlap(box, other), 0);
      if (cost < best.cost) best = { ...box, cost };
    }
  }
  return best;
}

function paintTags(pen, tags, size, family, inked) {
  const taken = tags.map(({ point }) => ({ x: point[0] - 7, y: point[1] - 7, width: 14, height: 14 }));
  const fonts = [`600 12px ${family}`, `12px ${family}`];
  const widthOf = (words, font) => Object.assign(pen, { font }).measureText(words).width;
  const boxes = tags.map(({ point, words, remark, colour = "#222" }) => {
    const [first, second] = [widthOf(words, fonts[0]), remark ? 5 + widthOf(remark, fonts[1]) : 0];
    const box = freeBox(point, Math.min(size[0] - 4, first + second + 14), size, taken, inked);
    taken.push(box);
    const clamp = (at, from, length) => Math.max(from, Math.min(from + length, at));
    Object.assign(pen, { strokeStyle: colour, lineWidth: 1 });
    pen.stroke(new Path2D(`M${point}L${clamp(point[0], box.x, box.width)},${clamp(point[1], box.y, box.height)}`));
    return { ...box, words, remark, colour, first, second };
  });
  for (const { x, y, width, words, remark, colour, first, second } of boxes) {
    pen.fillStyle = "rgba(255,255,255,0.94)";
    pen.fillRect(x, y, width, TAG_HEIGHT);
    pen.fillStyle = colour;
    pen.fillRect(x, y, 3, TAG_HEIGHT);
    const room = Math.min(first, width - second - 14);
    Object.assign(pen, { font: fonts[0], fillStyle: "#222" }).fillText(words, x + 8, y + 14, room);
    if (remark) Object.assign(pen, { font: fonts[1], fillStyle: "#555" }).fillText(remark, x + 13 + room, y + 14);
  }
  return boxes;
}
