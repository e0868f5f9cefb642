// If a page is too busy to load a widget's code within two seconds, anywidget draws the widget but
// drops every later message to it. So once we are drawn, we hand the messages straight to the
// handler of its base class, and ask for whatever we missed. That is only for Jupyter's own comms,
// where a new listener replaces the old. Colab's would keep both, and deliver everything twice.

async function keepListening(model) {
  const real = await model.widget_manager?.get_model(model.get("identity"));
  if (!real?.comm?.jsServicesComm || real.oxListening) return;
  const base = Object.getPrototypeOf(Object.getPrototypeOf(real));
  real.oxListening = true;
  real.comm.on_msg(base._handle_comm_msg.bind(real));
  real.comm.send({ method: "request_state" }, real.callbacks());
}
