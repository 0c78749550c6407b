import { join } from "node:path";
import { expect, test } from "vitest";
import { createFileCheckpoint } from "../../../src/sdk/client/checkpoint-file.ts";
import { createTempDir } from "../../support/temp-dir.ts";

class Counter {
  #count = 7;
  get count() {
    return this.#count;
  }
}

class Point {
  x = 1;
}

test("a checkpoint rejects a class instance that would lose data, and keeps the previous state", async () => {
  const checkpoint = createFileCheckpoint<unknown>(join(createTempDir(), "checkpoint"));
  const saveState = async (state: unknown) => checkpoint.save({ definition: "d", cursor: "c", state });
  const state: any = { at: new Date(5), ids: new Set([1n]), bytes: Buffer.from("a"), point: new Point() };
  state.cycle = state;
  await saveState(state);

  await expect(saveState({ totals: new Map([["acme", new Counter()]]) })).rejects.toMatchObject({
    code: "invalid_request",
    message: expect.stringContaining("state.totals[0][1] is a Counter"),
  });
  expect((await checkpoint.load())!.state).toEqual(state);
});
