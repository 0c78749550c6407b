// Runs the executions that the poller submits.
import { startMember } from "leasehold/member";

const member = await startMember({
  pool: "orders",
  work({ input }) {
    console.log(`loaded row ${input.id}: ${input.item}`);
  },
});

for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => void member.drain(signal));
const cause = await member.closed();
if (cause) throw cause;
