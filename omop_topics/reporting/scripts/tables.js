// Each table's rows are JSON, as [displayed texts, exact values] or as tab-separated lines.
// Only the first rows are in the document.
class DataTable {
  static byElement = new Map();

  constructor(element) {
    this.element = element;
    this.body = element.querySelector("tbody");
    this.headers = [...element.querySelectorAll("th")];
    this.pageSize = this.limit = this.body.rows.length;
    this.filter = "";
    this.headers.forEach((header, index) => header.querySelector("button")?.addEventListener("click", () => this.sort(index)));
    element.querySelector(".more")?.addEventListener("click", () => this.render((this.limit += 5 * this.pageSize)));
    element.querySelector(".save-csv")?.addEventListener("click", () => this.saveRows());
    DataTable.byElement.set(element, this);
  }

  get rows() {
    if (!this.parsedRows) {
      const rows = JSON.parse(this.element.querySelector(":scope > script").textContent);
      this.parsedRows = typeof rows === "string" ? (rows.match(/.+/g) ?? []).map((line) => [line.split("\t")]) : rows;
    }
    return this.parsedRows;
  }

  findRows(query) {
    if (!query) return this.rows;
    return this.rows.filter((row) => matchesQuery((row.searchText ??= normalizeText(row[0].join(" "))), query));
  }

  setFilter(query) {
    if (query === this.filter) return;
    this.filter = query;
    this.render();
  }

  sort(index) {
    const direction = this.headers[index].ariaSort === "ascending" ? -1 : 1;
    this.headers.forEach((header) => (header.ariaSort = null));
    this.headers[index].ariaSort = direction > 0 ? "ascending" : "descending";
    const collator = new Intl.Collator("en", { numeric: true });
    // Text such as "1,196–1,200" or "87% (78–100)" sorts by its leading number. Empty cells come last.
    const getKey = (row) => {
      const cell = (row[1] ?? row[0])[index];
      const value = Array.isArray(cell) ? (cell[0] ?? cell[1]) : cell;
      const number = typeof value === "string" ? parseFloat(value.replaceAll(",", "").replace("−", "-")) : value;
      return Number.isFinite(number) ? [0, number] : value ? [1, value] : [2, 0];
    };
    const keys = new Map(this.rows.map((row) => [row, getKey(row)]));
    this.rows.sort((first, second) => {
      const [[firstKind, a], [secondKind, b]] = [keys.get(first), keys.get(second)];
      return firstKind - secondKind || direction * (firstKind === 1 ? collator.compare(a, b) : a - b);
    });
    this.render();
  }

  render() {
    const rows = this.findRows(this.filter);
    this.body.replaceChildren();
    for (const [texts] of rows.slice(0, this.limit)) {
      const row = this.body.insertRow();
      texts.forEach((text) => (row.insertCell().textContent = text));
    }
    const shownCount = Math.min(this.limit, rows.length);
    const count = `${shownCount.toLocaleString("en")} of ${this.rows.length.toLocaleString("en")} rows`;
    const status = this.element.querySelector(".row-count");
    if (status) status.textContent = shownCount < this.rows.length ? `${count}${this.filter ? ", filtered by the search" : ""}` : "";
    this.element.querySelector(".more")?.toggleAttribute("hidden", shownCount === rows.length);
  }

  saveRows() {
    const rows = this.findRows(this.filter).map(([texts, values]) => values ?? texts);
    // An array is [value] or [value, lower limit, upper limit], and the limits get columns of their own.
    const widths = this.headers.map((_, index) => (rows.some((row) => Array.isArray(row[index]) && row[index].length > 1) ? 3 : 1));
    const expandRow = (row) => row.flatMap((cell, index) => [cell, null, null].flat().slice(0, widths[index]));
    const titles = this.headers.map(({ textContent: title }) => [title, `${title}, lower limit`, `${title}, upper limit`]);
    saveCsv(this.element.id, [titles, ...rows].map(expandRow));
  }
}

document.querySelectorAll("figure.grid").forEach((element) => new DataTable(element));
