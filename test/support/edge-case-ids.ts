/** Valid ids that have a special meaning in a subject, an object, a query, a pattern, a log or a terminal. */
export const EDGE_CASE_IDS = [
  ["a b", "a.b", "*", ">", "a%2Eb", "%", ".", "m#1", " "],
  ["__proto__", "constructor", "toJSON"],
  ["'; DROP TABLE commits; --", '"},"ok":false,"x":{"', "\\", "$&$'", "%s%o", "../../x", "=1+1", "<b>"],
  ["\u202eevil", "a\u2028b", "\ufeff", "e\u0301", "é", "😀", "\uffff"],
  ["x".repeat(256), '"'.repeat(256), "😀".repeat(64)],
].flat();
