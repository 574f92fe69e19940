// Reads `key=value key="a value with spaces"` into [name, value] pairs.

export function parseAttributes(text) {
  return (text.match(/[^\s=]+=(?:"[^"]*"|'[^']*')(?!\S)|\S+/g) ?? []).map((word) => {
    const [, name, value] = word.match(/^([^=]+)=(.*)$/) ?? [];
    if (!name) throw new Error(`Write each attribute as key=value, and quote a value with spaces: ${word}`);
    return [name, value.replace(/^(["'])(.*)\1$/, "$2")];
  });
}
