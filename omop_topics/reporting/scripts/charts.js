// A chart is a static image until it nears the viewport, so a long report opens quickly and always prints whole.
const chartViews = new Map();

function getChartView(container) {
  if (!chartViews.has(container)) chartViews.set(container, renderChart(container));
  return chartViews.get(container);
}

const NARROW_WIDTH = 480, NARROW_LABEL_WIDTH = 170, MIN_PLOT_WIDTH = 130, MIN_SCALE = 0.7;

function parseSpecification(container, availableWidth) {
  const limitLabels = (key, value) => (key === "labelLimit" || key === "limit" ? Math.min(value, NARROW_LABEL_WIDTH) : value);
  const json = container.querySelector(":scope > script").textContent;
  const specification = JSON.parse(json, availableWidth < NARROW_WIDTH ? limitLabels : undefined);
  const panelWidth = specification.usermeta?.panelWidth;
  if (panelWidth) specification.columns = Math.max(1, Math.min(specification.columns, Math.floor(availableWidth / panelWidth)));
  return specification;
}

async function renderChart(container) {
  const target = document.createElement("div");
  const availableWidth = container.closest("article, section").clientWidth;
  const specification = parseSpecification(container, availableWidth);
  // `ast` interprets expressions, since the page's Content Security Policy forbids eval.
  const embed = () => vegaEmbed(target, specification, { actions: false, renderer: "svg", ast: true });
  const getSvg = () => target.querySelector("svg");
  let result = await embed();
  // A chart that is too wide gets a narrower plot, then is scaled down, and only then scrolls.
  const excessWidth = getSvg().width.baseVal.value - availableWidth;
  const panel = specification.spec ?? specification;
  if (excessWidth > 0 && panel.width > MIN_PLOT_WIDTH && !specification.usermeta?.hasFixedWidth) {
    result.finalize();
    panel.width = Math.max(MIN_PLOT_WIDTH, panel.width - excessWidth);
    result = await embed();
  }
  getSvg().style.minWidth = `${MIN_SCALE * getSvg().width.baseVal.value}px`;
  container.replaceChildren(target);
  restoreMenus(container);
  return result.view;
}

// Returns the data rows behind the marks that are drawn now, without axes and legends.
function collectChartRows(node, rows = new Set()) {
  if (["axis", "legend", "title"].includes(node.role)) return rows;
  for (const item of node.items ?? []) {
    if (node.role === "mark" && item.datum && item.opacity !== 0) rows.add(item.datum.datum ?? item.datum);
    collectChartRows(item, rows);
  }
  return rows;
}

function saveChartRows(name, view) {
  const isDataKey = (key) => !key.startsWith("_") && !key.endsWith("_sort_index");
  const rows = [...collectChartRows(view.scenegraph().root)].filter((row) => Object.keys(row).some(isDataKey));
  const isScalar = (value) => value === null || typeof value !== "object";
  const keys = new Set(rows.flatMap((row) => Object.keys(row).filter((key) => isScalar(row[key]))));
  const columns = [...keys].filter(isDataKey);
  const lines = new Set(rows.map((row) => JSON.stringify(columns.map((column) => (isScalar(row[column]) ? row[column] : null)))));
  saveCsv(name, [columns, ...[...lines].map((line) => JSON.parse(line))]);
}

const chartObserver = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => getChartView(entry.target)),
  { rootMargin: "600px" },
);
for (const container of document.querySelectorAll(".interactive")) {
  const figure = container.closest("figure");
  const name = figure.id.replace("figure-", "");
  const getView = async () => (await getChartView(container)).runAsync();
  chartObserver.observe(container);
  figure.querySelector(".save-csv").addEventListener("click", async () => saveChartRows(name, await getView()));
  figure.querySelector(".save-svg").addEventListener("click", async () => {
    saveFile(`${name}.svg`, "image/svg+xml", await (await getView()).toSVG());
  });
}

// A panel that starts hidden has no static images, so its charts are drawn once it is selected, for printing.
function renderSelectedPanels() {
  for (const container of document.querySelectorAll(".panel .interactive:not(.panel[hidden] *)")) {
    if (!container.querySelector("img")) getChartView(container);
  }
}
document.addEventListener("change", renderSelectedPanels);
renderSelectedPanels();
