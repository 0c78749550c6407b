/** Lets the parent process call these functions. A failure ends this process, and so the measurement. */
export function serveCalls(functions) {
  process.on("message", ({ name, args }) => {
    void Promise.resolve(functions[name](...args)).then((result) => process.send({ result }));
  });
}
