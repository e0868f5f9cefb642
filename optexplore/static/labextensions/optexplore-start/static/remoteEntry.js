// A JupyterLab extension that runs the start notebook, so that `optexplore lab` opens on a live
// dashboard. Only that command loads it. It is written directly in Lab's prebuilt format, a module
// container on `window._JUPYTERLAB`, so that the project needs no JavaScript build.
(() => {
  // The launcher supplies the path and the cells of the notebook as it ships in the package.
  const pageConfig = JSON.parse(document.getElementById("jupyter-config-data").textContent);
  const start = JSON.parse(pageConfig.optexploreStart ?? "null");

  function isPristine(panel) {
    const cells = Array.from(panel.context.model.cells, (c) => [c.type, c.sharedModel.getSource()]);
    return JSON.stringify(cells) === JSON.stringify(start.cells);
  }

  async function hasRunCells(kernel) {
    const reply = await kernel.requestExecute({ code: "", silent: true }).done;
    return reply.content.execution_count > 0;
  }

  async function runIfOurs(app, panel) {
    await panel.context.ready;
    await panel.sessionContext.ready;
    const kernel = panel.sessionContext.session?.kernel;
    // After a page reload the kernel still holds the dashboard, and Lab restores it.
    if (!kernel || (await hasRunCells(kernel))) return;
    if (app.shell.currentWidget !== panel || !isPristine(panel)) return;
    app.shell.collapseLeft();
    panel.content.activeCellIndex = 0;
    await app.commands.execute("notebook:run-cell");
    await panel.context.save(); // a reload finds the dashboard through the saved output
  }

  function activate(app) {
    const seen = new WeakSet();
    const look = () => {
      const panel = app.shell.currentWidget;
      if (!start || panel?.context?.path !== start.path || !panel.sessionContext) return;
      if (seen.has(panel)) return;
      seen.add(panel);
      runIfOurs(app, panel);
    };
    app.restored.then(() => {
      app.shell.currentChanged.connect(look);
      look();
    });
  }

  const plugin = { id: "optexplore-start:run", autoStart: true, activate };
  window._JUPYTERLAB ??= {};
  window._JUPYTERLAB["optexplore-start"] = {
    init: async () => {},
    get: async () => () => ({ __esModule: true, default: plugin }),
  };
})();
