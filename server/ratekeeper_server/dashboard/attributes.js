// Reads `key=value key="a value with spaces"` into [name, value] pairs, and writes them so.

export function parseAttributes(text) {
  return (text.match(/[^\s=]+=(?:"[^"]*"|'[^']*')(?!\S)|\S+/g) ?? []).map((word) => {
    const [, name, value] = word.match(/^([^=]+)=(.*)$/) ?? [];
    if (!name) throw new Error(`Write each attribute as key=value, and quote a value with spaces: ${word}`);
    return [name, value.replace(/^(["'])(.*)\1$/, "$2")];
  });
}

function quoted(value) {
  if (/^[^\s"']+$/.test(value)) return value;
  return value.includes('"') ? `'${value}'` : `"${value}"`;
}

export const writeAttributes = (pairs) => pairs.map(([name, value]) => `${name}=${quoted(value)}`).join(" ");
