// What the page does for a whole dashboard: keyboard access, pictures, and noticing that the kernel
// is gone, which the kernel cannot tell us (widgets/stills.ipynb).

const GONE = "The kernel has stopped, so this is only the last picture. Run the cell again to bring the dashboard back.";
const CUT_OFF = "The connection to the kernel is lost, so this picture may be out of date.";

function render({ model, el }) {
  const root = () => el.closest(".ox-dashboard");
  const manager = model.widget_manager;
  const [kernel, takeStill] = [manager?.kernel, stillTaker((bytes) => model.send("still", undefined, [bytes]))];
  let gone = false;
  el.classList.add("ox-companion");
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
  model.on("msg:custom", async () => plotsIn(root()).length && download(await sheetOf(root(), 2)));
  keepListening(model);
  const stop = keepAccessible(el);
  return () => {
    clearInterval(timer);
    kernel?.statusChanged.disconnect(look);
    stop();
  };
}

export default { render };
