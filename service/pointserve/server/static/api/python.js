// Writes a call as a Python program, from the same description that the page sends.

const WIDTH = 96;

/** `scanLine` defines `points`; every other input brings its own expression. */
export function asPython(call, scanLine, { url, needsKey }) {
  const definitions = Object.entries(call.inputs)
    .filter(([, { python }]) => python)
    .map(([name, { python }]) => `${name} = ${python}`);
  const key = needsKey ? ', api_key=os.environ["POINTSERVE_API_KEY"]' : "";
  const connect = `with pointserve.Client(${literal(url)}${key}) as client:`;
  const body = [
    scanLine,
    ...definitions,
    "",
    ...formatCall(call, connect),
    "",
    ...call.pythonSummary,
  ];
  const usesNumpy = body.some((line) => line.includes("np."));
  const imports = [needsKey && "import os", usesNumpy && "import numpy as np", "import pointserve"];
  return [...imports.filter(Boolean), "", ...body, ""].join("\n");
}

/** JSON's strings and numbers are also Python's. */
export function literal(value) {
  return Array.isArray(value) ? `(${value.map(literal).join(", ")})` : JSON.stringify(value);
}

function formatCall(call, connect) {
  if (!call.model) return (call.steps.length === 1 ? operatorLines : pipelineLines)(call, connect);
  const inputs = Object.keys(call.inputs).map((name) => `${name}=${name}`);
  return [connect, invocation("result = client.infer", [literal(call.model), ...inputs], "    ")];
}

function operatorLines(call, connect) {
  const [step] = call.steps;
  const all = [...argumentsOf(step), ...optionsOf(call)];
  return [connect, invocation(`result = client.${step.op}`, all, "    ")];
}

function pipelineLines(call, connect) {
  return [
    invocation("p = pointserve.Pipeline", optionsOf(call)),
    ...call.steps.map((step) => invocation(`${step.name} = p.${step.op}`, argumentsOf(step))),
    invocation("p.output", keywords(call.outputs, String)),
    connect,
    "    result = client.run(p)",
  ];
}

function argumentsOf({ inputs, attrs }) {
  return [...keywords(inputs, String), ...keywords(attrs, literal)];
}

function optionsOf({ backend, soc }) {
  return keywords({ backend: backend === "auto" ? undefined : backend, soc }, literal);
}

function keywords(values, spell) {
  return Object.entries(values)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name}=${spell(value)}`);
}

/** A call on one line if it fits, else with its arguments filled into indented lines. */
function invocation(callee, all, indent = "") {
  const whole = `${indent}${callee}(${all.join(", ")})`;
  if (whole.length <= WIDTH) return whole;
  const lines = [];
  for (const argument of all) {
    const fits = lines.length > 0 && lines.at(-1).length + argument.length + 2 <= WIDTH;
    lines.push(`${fits ? lines.pop() : `${indent}   `} ${argument},`);
  }
  return [`${indent}${callee}(`, ...lines, `${indent})`].join("\n");
}
