// Submits each row of a growing SQLite table exactly once, however often the process is killed.
import { setTimeout as sleep } from "node:timers/promises";
import { DatabaseSync } from "node:sqlite";
import { startWorker } from "leasehold/member";

const ROWS_PER_COMMIT = 100;
const POLL_MS = 50;

const worker = await startWorker({
  pool: "orders",
  async run(container) {
    const { metadata, state, signal } = container;
    const db = new DatabaseSync(metadata.file, { readOnly: true, timeout: 5_000 });
    try {
      const selectRowsAfter = db.prepare("SELECT id, item FROM orders WHERE id > ? ORDER BY id LIMIT ?");
      let cursor = Number((await state.get("cursor")) ?? 0);
      console.log(`polling after row ${cursor}`);
      while (!signal.aborted) {
        const rows = selectRowsAfter.all(cursor, ROWS_PER_COMMIT);
        if (rows.length === 0) {
          await sleep(POLL_MS);
          continue;
        }
        cursor = rows.at(-1).id;
        // The rows and the cursor are one append. If this throws, `run` restarts and rereads the cursor.
        await container.commit({
          submit: rows.map((row) => ({ pipeline: "load-order", input: row })),
          state: { cursor: String(cursor) },
        });
      }
    } finally {
      db.close();
    }
  },
});

for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => void worker.drain(signal));
const cause = await worker.closed();
if (cause) throw cause;
