// Renders a chart to SVG in a bare V8, which has no fonts. It is evaluated before Vega, and is not part of the page.
globalThis.window = globalThis;
globalThis.setInterval = globalThis.clearInterval = () => {};
globalThis.structuredClone = (value) => {
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map(structuredClone);
  if (value instanceof Set) return new Set(value);
  return Object.fromEntries(Object.entries(value).map(([key, child]) => [key, structuredClone(child)]));
};

// Advance widths of U+0020 to U+007E in Arial and Liberation Sans, in thousandths of the font size.
const ASCII_WIDTHS = [
  278, 278, 355, 556, 556, 889, 667, 191, 333, 333, 389, 584, 278, 333, 278, 278, 556, 556, 556, 556, 556, 556, 556, 556,
  556, 556, 278, 278, 584, 584, 584, 556, 1015, 667, 667, 722, 722, 667, 611, 778, 722, 278, 500, 667, 556, 833, 722, 778,
  667, 778, 722, 667, 611, 722, 667, 944, 667, 667, 611, 278, 278, 278, 469, 556, 333, 556, 556, 500, 556, 556, 278, 556,
  556, 222, 222, 500, 222, 833, 556, 556, 556, 556, 333, 500, 278, 556, 500, 722, 500, 500, 500, 334, 260, 334, 584,
];

// Vega measures text with a canvas's context.
const textContext = {
  font: "",
  measureText(text) {
    let width = 0;
    for (const character of text) {
      const code = character.codePointAt(0);
      // Upper estimates for other alphabets and for ideographs, so that no label is cut off.
      width += ASCII_WIDTHS[code - 32] ?? (code < 0x2000 ? 720 : 1000);
    }
    const fontSize = this.font.match(/([\d.]+)px/)[1];
    return { width: (width * fontSize * (this.font.includes("bold") ? 1.1 : 1)) / 1000 };
  },
};

// The bundle exports only vegaEmbed, which needs an element even when it draws nothing.
const createElement = () => ({
  getContext: () => textContext,
  getRootNode: () => document,
  classList: { add() {}, toggle() {} },
  childNodes: [],
  style: {},
  setAttribute() {},
  addEventListener() {},
  removeEventListener() {},
});
globalThis.ShadowRoot = class {};
globalThis.document = { createElement };

async function renderSvg(json) {
  const specification = JSON.parse(json);
  // Invisible layers and tooltips respond to a pointer only.
  const panel = specification.spec ?? specification;
  panel.layer &&= panel.layer.filter((layer) => layer.mark?.opacity !== 0);
  specification.config.mark.tooltip = false;
  specification.config.events = { bind: "none" };
  const options = { actions: false, defaultStyle: false, hover: false, tooltip: false, renderer: "none" };
  const { view } = await vegaEmbed(createElement(), specification, options);
  return view.toSVG();
}
