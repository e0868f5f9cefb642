// The box that "Copy as code" opens (dashboards/parts.ipynb).

function render({ model, el }) {
  const text = document.createElement("pre");
  const [copy, close] = ["Copy", "Close"].map((label) => {
    const button = document.createElement("button");
    button.className = "jupyter-button";
    button.textContent = label;
    return button;
  });
  el.classList.add("ox-code");
  el.append(text, copy, close);

  async function toClipboard() {
    try {
      await navigator.clipboard.writeText(model.get("code"));
      copy.textContent = "Copied";
    } catch {
      window.getSelection().selectAllChildren(text); // the browser refused, so leave it to Ctrl+C
    }
  }

  function update() {
    text.textContent = model.get("code");
    el.hidden = !model.get("code");
    copy.textContent = "Copy";
  }

  copy.onclick = toClipboard;
  close.onclick = () => {
    model.set("code", "");
    model.save_changes();
  };
  model.on("change:code", () => {
    update();
    if (model.get("code")) toClipboard();
  });
  update();
  keepListening(model);
  return keepAccessible(el);
}

export default { render };
