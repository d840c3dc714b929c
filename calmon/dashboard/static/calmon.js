// Draws each element that carries a Plotly figure, in the dashboard's own look.
const axis = (own) => ({
  gridcolor: "#e8ebef", linecolor: "#c9cfd7", zeroline: false, automargin: true, fixedrange: true, ...own,
  title: { standoff: 6, font: { size: 12 }, ...own.title },
});

for (const element of document.querySelectorAll("[data-figure]")) {
  const { data, layout } = JSON.parse(element.dataset.figure);
  Plotly.newPlot(element, data, {
    ...layout,
    xaxis: axis(layout.xaxis),
    yaxis: axis(layout.yaxis),
    font: { family: getComputedStyle(element).fontFamily, size: 11, color: "#39424e" },
    margin: { l: 8, r: 12, t: 16, b: 8 },
    showlegend: data.length > 1,
    legend: { orientation: "h", x: 0, y: 1.04, yanchor: "bottom", traceorder: "normal" },
    dragmode: false,
  }, { displayModeBar: false, responsive: true });
}
