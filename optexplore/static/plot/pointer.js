// What the pointer does beyond plotly's own zooming: clicks anywhere, dragging handles, and a
// tooltip for the paths on the canvas.

function watchPointer(el, graph, view, send) {
  const tip = element("div", { className: "ox-tip", hidden: true });
  el.append(tip);
  const onPlot = (event) => event.target.classList?.contains("nsewdrag");

  function pixels(event) {
    const { xaxis, yaxis } = graph._fullLayout;
    const box = graph.getBoundingClientRect();
    return [event.clientX - box.left - xaxis._offset, event.clientY - box.top - yaxis._offset];
  }

  function coordinates(event) {
    const [{ xaxis, yaxis }, [left, top]] = [graph._fullLayout, pixels(event)];
    const inside = (axis, at) => axis.p2c(Math.max(0, Math.min(axis._length, at)));
    return [inside(xaxis, left), inside(yaxis, top)];
  }

  function distanceFrom(event) {
    const [place, [left, top]] = [toPixels(graph), pixels(event)];
    return (x, y) => {
      const [a, b] = place(x, y);
      return Math.hypot(a - left, b - top);
    };
  }

  function handleAt(event) {
    const distance = distanceFrom(event);
    return (view.frame().handles ?? []).findIndex((point) => distance(...point) < 12);
  }

  // One move is in flight at a time, so a slow kernel skips moves and never queues them.
  let [waiting, unsent] = [null, null];
  function sendMove(values) {
    if (waiting !== null) return void (unsent = values);
    send("drag", ...values);
    waiting = setTimeout(answered, 250);
  }
  function answered() {
    clearTimeout(waiting);
    const next = unsent;
    [waiting, unsent] = [null, null];
    if (next) sendMove(next);
  }

  // A click waits a moment, in case it is half of the double click that resets the zoom.
  let single = null;
  function clicked(point) {
    const second = single !== null;
    clearTimeout(single);
    single = second ? null : setTimeout(() => ((single = null), send("click", ...view.moveStart(point))), 300);
  }

  function drag(index) {
    const move = (event) => sendMove([index, ...view.moveStart(coordinates(event))]);
    window.addEventListener("pointermove", move);
    window.addEventListener("pointerup", () => window.removeEventListener("pointermove", move), {
      once: true,
    });
  }

  el.addEventListener("pointerdown", (pressed) => {
    if (pressed.button !== 0 || !onPlot(pressed)) return;
    if (handleAt(pressed) >= 0) {
      pressed.preventDefault(); // which keeps the press from plotly
      return drag(handleAt(pressed));
    }
    // plotly covers the page while the button is down, so the release arrives on the window.
    const release = (event) => {
      const moved = Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY);
      if (moved <= 4) clicked(coordinates(event));
    };
    window.addEventListener("pointerup", release, { once: true, capture: true });
  });

  el.addEventListener("pointerleave", () => (tip.hidden = true));
  el.addEventListener("pointermove", (event) => {
    tip.hidden = true;
    if (event.buttons || !onPlot(event)) return;
    event.target.style.cursor = handleAt(event) >= 0 ? "grab" : "";
    const distance = distanceFrom(event);
    let best = { away: 10 };
    for (const path of view.frame().paths ?? []) {
      for (let i = path.name ? shownLength(path, view.step()) - 1 : -1; i >= 0; i--) {
        const away = distance(path.x[i], path.y[i]);
        if (away < best.away) best = { away, path, i };
      }
    }
    if (!best.path) return;
    const { path, i } = best;
    const where = `(${short(path.x[i])}, ${short(path.y[i])})`;
    const facts = path.loss ? `${where}, loss ${short(path.loss[i])}` : short(path.y[i]);
    tip.textContent = `${path.name}, step ${stepOf(path, i)}: ${facts}`;
    tip.hidden = false;
    const box = el.getBoundingClientRect();
    tip.style.left = `${Math.max(0, Math.min(event.clientX - box.left + 12, box.width - tip.offsetWidth))}px`;
    tip.style.top = `${event.clientY - box.top + 14}px`;
  });

  return answered;
}
