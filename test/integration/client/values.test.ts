import { expect, test } from "vitest";
import { startRig } from "../../support/rig.ts";

class Account {
  id = 1;
  #balance = 5;
  get balance() {
    return this.#balance;
  }
}

const REJECTED_VALUES = [
  [Buffer.from("ab"), ": is a Buffer.*base64"],
  [new Float64Array(2), ": is a Float64Array"],
  [new ArrayBuffer(2), ": is an ArrayBuffer"],
  [new Date(NaN), ": is an invalid Date"],
  [[1, undefined], "\\[1\\]: is undefined"],
  [Array(1), "\\[0\\]: is undefined"],
  [new Account(), ": is an Account"],
  [
    new (class Token {
      #secret = 1;
      read() {
        return this.#secret;
      }
    })(),
    ": is a Token",
  ],
  [Object(7), ": is a Number"],
  [new Error("failed"), ": is an Error"],
  [{ toJSON: () => new Date(0) }, ": is a Date"],
];

const getMessage = (call) =>
  Promise.try(call).then(
    () => "accepted",
    (error) => error.message,
  );

test("a value that JSON would change is rejected with its path, wherever the SDK takes one", async () => {
  const { pool, startMember } = await startRig();
  const submission = { tenantId: "acme", pipeline: "p" };
  const messagesInLease = [];
  await startMember({
    async work(lease) {
      const [value] = REJECTED_VALUES[lease.input];
      messagesInLease[lease.input] = [
        await getMessage(() => lease.progress({ value })),
        await getMessage(() => lease.submit({ pipeline: "p", input: { value } })),
      ];
      return { value };
    },
  });

  for (const [index, [value, suffix]] of REJECTED_VALUES.entries()) {
    const { status, error } = await pool.result(await pool.submit({ ...submission, instance: "i", input: index }));
    expect(status).toBe("failed");
    const schedule = {
      tenantId: "acme",
      scheduleId: "s",
      everyMs: 60_000,
      submit: { pipeline: "p", input: { value } },
    };
    expect([
      error.message,
      ...messagesInLease[index],
      await getMessage(() => pool.submit({ ...submission, input: { value } })),
      await getMessage(() => pool.ensureSchedule(schedule)),
      await getMessage(() => pool.ensureContainer({ tenantId: "acme", containerId: "c", metadata: { value } })),
    ]).toEqual(
      ["output", "progress", "submit\\[0\\].input", "input", "submit.input", "metadata"].map((field) =>
        expect.stringMatching(`^${field}.value${suffix}`),
      ),
    );
  }
});

test("-0, lone surrogates and unusual keys round-trip in inputs, outputs, progress, metadata and state", async () => {
  const { pool, startMember } = await startRig();
  const text = "\ud800 \0 \u2028 \udc00";
  const value = { zero: -0, [text]: [text, 2 ** 60, 5e-324], ["__proto__"]: { toJSON: 1 } };
  await startMember({
    async work(lease) {
      if (lease.pipeline === "child") return lease.input;
      lease.progress(lease.input);
      await lease.commit({
        state: { text },
        submit: [{ pipeline: "child", executionId: "child", input: lease.input }],
      });
      return lease.input;
    },
  });
  const ref = await pool.submit({ tenantId: "acme", pipeline: "p", instance: "i", input: value });
  const { output, progress } = await pool.result(ref);
  const child = await pool.result({ tenantId: "acme", executionId: "child" });
  const { metadata } = await pool.ensureContainer({ tenantId: "acme", containerId: "c", metadata: value });
  const { input } = await pool.execution(ref);
  expect([input, output, progress, child.output, metadata]).toEqual(Array(5).fill(value));
  expect(await pool.state({ tenantId: "acme", instance: "i" })).toMatchObject([{ value: text }]);
});
