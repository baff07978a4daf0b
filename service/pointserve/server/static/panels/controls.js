// The list of demonstrations, and the inputs for one's parameters.

import { element, find, withProperties } from "./dom.js";

export function showDemos(demos, chosen, choose) {
  const options = demos.map((demo) =>
    option("demo", demo === chosen, () => choose(demo), demo.title, element("code", demo.operator)),
  );
  find("#demos").replaceChildren(...options);
}

/** Each input writes to `values`, then calls `changed`. */
export function showParameters(demo, values, changed) {
  const controls = Object.entries(demo.parameters).map(([name, parameter]) => {
    const set = (value) => {
      values[name] = value;
      changed();
    };
    return (parameter.format ? slider : segments)(parameter, values[name], set);
  });
  find("#about").textContent = demo.about;
  find("#parameters").replaceChildren(...controls);
}

export function showBackends(backends) {
  const options = backends.map(({ name, available }) =>
    withProperties(element("option", available ? name : `${name} (absent)`), { value: name }),
  );
  find("#backend").replaceChildren(element("option", "auto"), ...options);
}

function slider({ label, values, format }, current, set) {
  const output = element("output");
  const input = withProperties(element("input"), {
    type: "range",
    max: values.length - 1,
    value: values.indexOf(current),
    ariaLabel: label,
    oninput() {
      describe();
      set(values[input.value]);
    },
  });
  const describe = () => (output.value = input.ariaValueText = format(values[input.value]));
  describe();
  return element("div", element("div.row", label, output), input);
}

function segments({ label, values }, current, set) {
  const options = values.map((value) => option(label, value === current, () => set(value), value));
  const group = element("div.segments", options);
  return element("div", label, withProperties(group, { role: "radiogroup", ariaLabel: label }));
}

function option(name, checked, onchange, ...content) {
  const radio = withProperties(element("input"), { type: "radio", name, checked, onchange });
  return element("label.option", radio, content);
}
