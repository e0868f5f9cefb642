// ipywidgets leaves slider handles without a name, and its folds cannot be reached by keyboard. This
// mends both within one dashboard. It is joined to companion.js, whose widget is in every dashboard.

function mend(root) {
  for (const handle of root.querySelectorAll(".noUi-handle:not([aria-label])")) {
    const name = handle.closest(".widget-slider").querySelector(".widget-label").textContent;
    if (name) handle.setAttribute("aria-label", name);
  }
  for (const header of root.querySelectorAll(".jupyter-widget-Collapse-header:not([role])")) {
    Object.assign(header, { role: "button", tabIndex: 0 });
    header.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      header.click();
    });
  }
}

// The notebook stops arrow keys before they reach a slider. Their old names get through.
function passArrows(event) {
  if (!event.key?.startsWith("Arrow") || !event.target.matches?.(".ox-dashboard .noUi-handle")) return;
  event.preventDefault();
  event.stopImmediatePropagation();
  event.target.dispatchEvent(new KeyboardEvent("keydown", { key: event.key.replace("Arrow", "") }));
}

// Returns a function that stops it.
function keepAccessible(el) {
  let [root, due] = [null, null];
  const watcher = new MutationObserver((changes) => {
    if (changes.some(({ target }) => !target.closest(".ox-plot, .widget-html"))) due ??= setTimeout(look, 200);
  });
  function look() {
    due = null;
    if (!root) {
      root = el.closest(".ox-dashboard");
      if (!root) return void (due = setTimeout(look, 500)); // not on the page yet
      root.dataset.lmSuppressShortcuts = "true"; // so that keys work a control, not the cell
      watcher.observe(root, { childList: true, subtree: true });
    }
    mend(root);
  }
  look();
  window.addEventListener("keydown", (globalThis.optexploreArrows ??= passArrows), true); // once
  return () => {
    clearTimeout(due);
    watcher.disconnect();
  };
}
