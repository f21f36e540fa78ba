// Traffic totals, and the charts of check volume and block rate.

import { createElement, createSvgElement, getElement } from "./dom.js";
import { formatCompactCount, formatCompactPercent, formatCount, formatPercent, formatTimestamp } from "./format.js";

const CHART_HEIGHT = 112, MARGIN_LEFT = 44, MARGIN_TOP = 8, MARGIN_BOTTOM = 20;
const PLOT_HEIGHT = CHART_HEIGHT - MARGIN_BOTTOM - MARGIN_TOP;
const ACTIONS = ["block", "review", "allow"];
const TIME_FORMAT_BY_STEP_S = {
  300: { hour: "numeric", minute: "2-digit" },
  3600: { weekday: "short", hour: "numeric" },
  86400: { month: "short", day: "numeric", timeZone: "UTC" },
};

// A failed check blocks its request, so errors count as blocks.
const countAction = (interval, action) => (interval[action] ?? 0) + (action === "block" ? (interval.error ?? 0) : 0);
const countChecks = (interval) => ACTIONS.reduce((sum, action) => sum + countAction(interval, action), 0);
const computeBlockRate = (interval) => countAction(interval, "block") / (countChecks(interval) || 1);

export function updateTraffic({ traffic: intervals, step_s: stepS }) {
  updateTotals(intervals);
  const maxChecks = roundAxisMaximum(Math.max(1, ...intervals.map(countChecks)));
  drawChart(getElement("volume"), intervals, stepS, maxChecks, formatCompactCount, renderVolumeBars);
  const maxBlockRate = roundAxisMaximum(Math.max(0.01, ...intervals.map(computeBlockRate)));
  drawChart(getElement("rate"), intervals, stepS, maxBlockRate, formatCompactPercent, renderBlockRateLine);
}

function updateTotals(intervals) {
  const sumIntervals = (getValue) => intervals.reduce((sum, interval) => sum + (getValue(interval) ?? 0), 0);
  const checkCount = sumIntervals(countChecks), errorCount = sumIntervals((interval) => interval.error);
  const formatActionRate = (action) =>
    checkCount ? formatPercent(sumIntervals((interval) => countAction(interval, action)) / checkCount) : "–";
  const renderTotal = (name, value, title) =>
    createElement("div", { title }, createElement("dd", {}, value), createElement("dt", {}, name));
  getElement("totals").replaceChildren(
    renderTotal("checks", formatCompactCount(checkCount), `${formatCount(checkCount)}, of which ${formatCount(errorCount)} failed and were blocked`),
    renderTotal("blocked", formatActionRate("block"), "Includes verdicts that shadow mode did not enforce"),
    renderTotal("review", formatActionRate("review"), "Allowed, and flagged for review"),
    renderTotal("dropped", formatCompactCount(sumIntervals((interval) => interval.dropped)), "Items lost because the database was slow or down"),
  );
}

function renderVolumeBars(intervals, scaleX, scaleY, intervalWidth) {
  return intervals.flatMap((interval, index) => {
    let cumulativeCount = 0;
    return ACTIONS.map((action) => {
      const bottom = scaleY(cumulativeCount), top = scaleY((cumulativeCount += countAction(interval, action)));
      return createSvgElement("rect", { class: action, x: scaleX(index) - 0.4 * intervalWidth, width: 0.8 * intervalWidth, y: top, height: bottom - top });
    });
  });
}

// The line has a gap at each interval without traffic.
function renderBlockRateLine(intervals, scaleX, scaleY) {
  const pathCommands = intervals.map((interval, index) => {
    const continuesLine = index > 0 && countChecks(intervals[index - 1]);
    return countChecks(interval) ? `${continuesLine ? "L" : "M"}${scaleX(index)} ${scaleY(computeBlockRate(interval))}h0` : "";
  });
  const markers = intervals.map((interval, index) =>
    countChecks(interval) && createSvgElement("circle", { class: "block", cx: scaleX(index), cy: scaleY(computeBlockRate(interval)), r: 2 }));
  return [createSvgElement("path", { class: "line", d: pathCommands.join("") }), ...markers];
}

function roundAxisMaximum(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * magnitude >= value * (1 - 1e-9));
}

function formatTooltip(interval) {
  const blocks = `${formatCount(countAction(interval, "block"))} blocked (${formatPercent(computeBlockRate(interval))})`;
  return `${formatTimestamp(interval.start)}\n${formatCount(countChecks(interval))} checks, ${blocks}`;
}

function drawChart(container, intervals, stepS, maxValue, formatValue, renderSeries) {
  const chartWidth = Math.max(container.clientWidth, 2 * MARGIN_LEFT);
  const intervalWidth = (chartWidth - MARGIN_LEFT) / intervals.length;
  const scaleX = (index) => MARGIN_LEFT + (index + 0.5) * intervalWidth;
  const scaleY = (value) => CHART_HEIGHT - MARGIN_BOTTOM - (value / maxValue) * PLOT_HEIGHT;
  const valueAxis = [0, maxValue].flatMap((value) => [
    createSvgElement("line", { x1: MARGIN_LEFT, x2: chartWidth, y1: scaleY(value), y2: scaleY(value) }),
    createSvgElement("text", { x: MARGIN_LEFT - 6, y: scaleY(value) + 4, "text-anchor": "end" }, formatValue(value)),
  ]);
  const timeAxis = [["start", 0], ["middle", intervals.length >> 1], ["end", intervals.length - 1]].map(([anchor, index]) =>
    createSvgElement("text", { x: scaleX(index), y: CHART_HEIGHT - 4, "text-anchor": anchor },
      formatTimestamp(intervals[index].start, TIME_FORMAT_BY_STEP_S[stepS])),
  );
  const tooltips = intervals.map((interval, index) =>
    createSvgElement("rect", { class: "tooltip-area", x: scaleX(index) - intervalWidth / 2, width: intervalWidth, y: MARGIN_TOP, height: PLOT_HEIGHT },
      createSvgElement("title", {}, formatTooltip(interval))),
  );
  const caption = container.previousElementSibling.firstChild.textContent;
  container.replaceChildren(
    createSvgElement("svg", { width: chartWidth, height: CHART_HEIGHT, role: "img", "aria-label": caption },
      valueAxis, timeAxis, renderSeries(intervals, scaleX, scaleY, intervalWidth), tooltips),
  );
}
