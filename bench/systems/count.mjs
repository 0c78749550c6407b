// The Node.js counterpart of count.py.
export default { work: ({ input }) => Object.keys(input).length };
