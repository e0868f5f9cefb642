// What the page does for a whole dashboard: keyboard access, pictures, and noticing that the kernel
// is gone, which the kernel cannot tell us (widgets/frame.ipynb).

// ipywidgets leaves slider handles without a name, and its folds cannot be reached by keyboard. This
// mends both within one dashboard.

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

// A schedule moves the number in a box several times a second, which would wipe out what the user is
// typing. So from a box's focus or first key until Enter, the kernel's values wait.
function guardTyping({ type, target: box }) {
  if (!box.matches?.(".ox-number input")) return;
  const native = Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value");
  if (type === "focusin" || type === "input") {
    const [get, set] = [() => native.get.call(box), (value) => (box.oxWaiting = value)];
    Object.defineProperty(box, "value", { configurable: true, get, set });
  } else if (delete box.value) {
    if (type === "focusout" && box.oxWaiting !== undefined) box.value = box.oxWaiting;
    delete box.oxWaiting;
  }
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
      for (const type of ["focusin", "input", "change", "focusout"]) root.addEventListener(type, guardTyping, true);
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

// A dashboard that has just been opened inside `root` reaches the page a little after this is asked.
function scrollToInner(root, tries = 50) {
  const inner = root?.querySelector(".ox-dashboard:has(.ox-plot[data-ready])");
  if (inner) inner.scrollIntoView({ block: "nearest", behavior: "smooth" });
  else if (tries) setTimeout(scrollToInner, 200, root, tries - 1);
}

const GONE = "The kernel has stopped, so this is only the last picture. Run the cell again to bring the dashboard back.";
const CUT_OFF = "The connection to the kernel is lost, so this picture may be out of date.";

function render({ model, el }) {
  const root = () => el.closest(".ox-dashboard");
  const manager = model.widget_manager;
  const [kernel, takeStill] = [manager?.kernel, stillTaker((bytes) => model.send("still", undefined, [bytes]))];
  let gone = false;
  el.classList.add("ox-banner");
  el.setAttribute("role", "alert");

  function look() {
    if (!root()) return;
    if (kernel) gone ||= kernel.isDisposed || /dead|restarting/.test(kernel.status) || manager.kernel?.id !== kernel.id;
    const words = gone ? GONE : ["connecting", "disconnected"].includes(kernel?.connectionStatus) ? CUT_OFF : "";
    if (el.textContent !== words) el.textContent = words;
    root().toggleAttribute("data-gone", Boolean(words));
    return !words;
  }

  kernel?.statusChanged.connect(look);
  const timer = setInterval(() => look() && takeStill(root()), 1000);
  model.on("msg:custom", async (message) => {
    if (message === "scroll") scrollToInner(root());
    else if (plotsIn(root()).length) download(await sheetOf(root(), 2));
  });
  const pong = () => model.send("pong");
  model.on("change:ping", pong);
  // A ping may have come before this page did, or before the subshell that gets past a running cell.
  const greeting = setTimeout(pong, 1500);
  keepListening(model);
  const stop = keepAccessible(el);
  return () => {
    clearInterval(timer);
    model.off("change:ping", pong);
    clearTimeout(greeting);
    kernel?.statusChanged.disconnect(look);
    stop();
  };
}

export default { render };
