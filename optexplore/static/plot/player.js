// Play, pause and scrub. It all happens in the browser, so it is smooth whatever the kernel is doing.

const PLAY_SECONDS = 8;

// Plots that name the same clock show the same step. Infinity means the whole path.
function clockNamed(name) {
  const clocks = (globalThis.optexploreClocks ??= new Map());
  if (!clocks.has(name)) clocks.set(name, { step: Infinity, views: new Set() });
  return clocks.get(name);
}

function setClock(clock, step) {
  clock.step = step;
  for (const repaint of clock.views) repaint();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function readout(arrows, step) {
  const index = shownLength(arrows, step) - 1;
  const rows = [...Object.keys(ARROWS), "step size"].filter((name) => arrows[name]?.[index]);
  const numbers = rows.map((name) => {
    const label = element("span", {}, `${name in ARROWS ? "➜" : ""} ${name} `);
    label.style.color = ARROWS[name] ?? "";
    return element("div", {}, label, `(${Array.from(arrows[name][index], short).join(", ")})`);
  });
  return [element("b", {}, arrows.name), ...numbers, element("pre", {}, arrows.equations)];
}

function makePlayer(currentFrame) {
  const toggle = element("button", { type: "button" }, "Play");
  const slider = element("input", { type: "range", min: 0, ariaLabel: "Step shown" });
  const count = element("span", {});
  const bar = element("div", { className: "ox-player", hidden: true }, toggle, slider, count);
  const panel = element("div", { className: "ox-readout", hidden: true });
  const clock = () => clockNamed(currentFrame().clock);
  let [animation, played, asked] = [null, null, false]; // `asked`: the user has touched the player

  function pause() {
    cancelAnimationFrame(animation);
    [animation, toggle.textContent] = [null, "Play"];
  }

  function goTo(step) {
    const ended = step >= currentFrame().player;
    if (ended) pause();
    setClock(clock(), ended ? Infinity : step);
  }

  function play() {
    const first = clock().step < Infinity ? clock().step : 0;
    const began = performance.now();
    toggle.textContent = "Pause";
    (function advance() {
      animation = requestAnimationFrame(advance);
      const share = (performance.now() - began) / (1000 * PLAY_SECONDS);
      goTo(first + Math.floor(share * currentFrame().player));
    })();
  }

  function update() {
    const { player, arrows, autoplay } = currentFrame();
    if (player && autoplay !== played) {
      played = autoplay; // a new race plays by itself, once
      if (autoplay && !matchMedia("(prefers-reduced-motion: reduce)").matches) {
        pause();
        [clock().step, asked] = [0, false];
        play();
      }
    }
    const step = player ? clock().step : Infinity;
    bar.hidden = !player;
    panel.hidden = !asked || !arrows || step === Infinity;
    if (!player) return pause();
    slider.max = player;
    slider.value = Math.min(step, player);
    count.textContent = `step ${slider.value}`;
    if (!panel.hidden) panel.replaceChildren(...readout(arrows, step));
  }

  toggle.onclick = () => {
    asked = true;
    if (animation === null) return play();
    pause();
    setClock(clock(), clock().step);
  };
  slider.oninput = () => {
    asked = true;
    pause();
    goTo(Number(slider.value));
  };
  bar.onkeydown = (event) => event.stopPropagation(); // or the notebook takes the arrow keys
  // The readout sits in the corner furthest from the racer.
  function dodge(graph) {
    const { arrows } = currentFrame();
    if (panel.hidden || !graph._fullLayout.xaxis) return;
    const index = Math.max(0, shownLength(arrows, clock().step) - 1);
    const [left, top] = toPixels(graph)(arrows.x[index], arrows.y[index]);
    panel.classList.toggle("ox-left", left > graph._fullLayout.xaxis._length / 2);
    panel.classList.toggle("ox-top", top > graph._fullLayout.yaxis._length / 2);
  }

  return { bar, panel, update, pause, dodge, asked: () => asked };
}
