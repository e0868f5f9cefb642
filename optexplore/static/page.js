// Shows `models` in a page with no kernel (widgets/plot.ipynb). It follows the plot's own code.

globalThis.optexplorePlotly = Promise.resolve(globalThis.Plotly);

function withBytes(value) {
  if (Array.isArray(value)) return value.map(withBytes);
  if (value === null || typeof value !== "object") return value;
  if (value.shape && "f4" in value) {
    return { ...value, f4: Uint8Array.from(atob(value.f4), (letter) => letter.charCodeAt(0)) };
  }
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, withBytes(item)]));
}

// A stand-in for a widget's model.
function modelOf(state) {
  const listeners = {};
  return {
    get: (name) => state[name],
    on: (event, listener) => (listeners[event] = listener),
    set(name, value) {
      state[name] = value;
      listeners[`change:${name}`]();
    },
    send() {},
  };
}

const plots = withBytes(models).map((state) => {
  const el = document.querySelector("main").appendChild(document.createElement("div"));
  return { el, model: modelOf(state) };
});
plots.forEach(render);
if (plots[0]?.model.get("frame").results) addRaceControls(...plots);
