const { runs, charts } = JSON.parse(document.getElementById("data").textContent);
const logScale = document.getElementById("log-scale");
const switches = [...document.querySelectorAll("[data-run]")];
const drawn = new Set();

// Plotly reads a few HTML tags in any text, and `%{...}` in a template.
const plain = (text) => text.replace(/[&<>%]/g, (mark) => `&#${mark.charCodeAt(0)};`);

function tracesOf(curve, index) {
  if (!curve || !switches[index].checked) return [];
  const { name, colour, dash } = runs[index];
  const trace = (points, what, style) => ({
    ...points,
    ...style,
    hovertemplate: `${plain(name)}<br>step %{x:,}: ${what}<extra></extra>`,
  });
  const marks = (symbol) => ({
    mode: "markers",
    marker: { symbol, size: 9, color: colour, line: { color: colour, width: 2 } },
  });
  return [
    trace(curve.line, "%{y:.5~g}", {
      mode: curve.line.x.length < 30 ? "lines+markers" : "lines",
      line: { color: colour, dash, width: 1.5 },
      marker: { size: 4 },
    }),
    trace(curve.restarts, "restarted", marks("diamond-open")),
    trace(curve.gaps, "NaN or infinite", marks("x-thin")),
  ].filter(({ x }) => x.length);
}

function draw(plot) {
  const axis = { gridcolor: "#e8e8e8", zeroline: false, automargin: true };
  const layout = {
    margin: { t: 8, r: 12, b: 36, l: 48 },
    font: { family: "system-ui, sans-serif", size: 11 },
    showlegend: false,
    uirevision: String(logScale.checked),
    xaxis: { ...axis, title: { text: "step", standoff: 4 } },
    yaxis: { ...axis, type: logScale.checked ? "log" : "linear", exponentformat: "e", minexponent: 6 },
  };
  const options = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "autoScale2d"]] };
  Plotly.react(plot, plot.chart.curves.flatMap(tracesOf), layout, options);
  drawn.add(plot);
}

// Later charts are drawn as they come near, so that a page with hundreds opens at once.
const nearing = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => isIntersecting && !drawn.has(target) && draw(target)),
  { rootMargin: "2000px" },
);

for (const [place, chart] of charts.entries()) {
  const figure = document.getElementById("charts").appendChild(document.createElement("figure"));
  figure.appendChild(document.createElement("figcaption")).textContent = chart.title;
  const plot = Object.assign(figure.appendChild(document.createElement("div")), { chart });
  if (place < 16) draw(plot);
  else nearing.observe(plot);
}
for (const input of [logScale, ...switches]) input.addEventListener("change", () => drawn.forEach(draw));
