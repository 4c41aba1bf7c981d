// A conversation is a tree. An edited message starts a branch beside the original, which keeps what followed.
//
// An exchange's `parent` is the number of the one that it follows, or -1. Without one, it follows the last.

export function parentOf({ number, parent = number - 1 }) {
  return parent;
}

/** The exchanges from the first to the one with that number. */
export function branchTo(exchanges, number) {
  const branch = [];
  for (let each = exchanges[number]; each; each = exchanges[parentOf(each)]) branch.push(each);
  return branch.reverse();
}

/** The number of the newest exchange that is this one, or follows it. */
export function newestAfter(exchanges, { number }) {
  const family = new Set([number]);
  for (const each of exchanges.slice(number + 1)) if (family.has(parentOf(each))) family.add(each.number);
  return [...family].at(-1);
}

/** The versions of each message, oldest first, by their parent. */
export function versionsByParent(exchanges) {
  return Map.groupBy(exchanges, parentOf);
}
