// Formats numbers, rates and times for display.

export function count(number) {
  return Math.round(number).toLocaleString("en");
}

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function rate(number) {
  return number < 100 ? String(Number(number.toFixed(1))) : count(number);
}

export function duration(seconds) {
  return seconds < 1 ? `${count(seconds * 1000)} ms` : `${rate(seconds)} s`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 3);
  return `${power ? rate(bytes / 1000 ** power) : count(bytes)} ${["B", "kB", "MB", "GB"][power]}`;
}

export function percent(share) {
  return `${Math.round(share * 100)}%`;
}

export function clock(milliseconds) {
  return new Date(milliseconds).toLocaleTimeString([], { hourCycle: "h23" });
}
