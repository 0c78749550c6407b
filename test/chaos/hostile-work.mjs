// The module of the chaos run's supervised pool. Every pipeline except `quick` ends its process.
import { setTimeout as sleep } from "node:timers/promises";

const PIPELINES = {
  quick: () => sleep(50),
  exit: () => process.exit(1),
  kill: () => process.kill(process.pid, "SIGKILL"),
  reject() {
    void Promise.reject(new Error("rejected during the lease"));
    return sleep(200);
  },
  leak() {
    void sleep(100).then(() => Promise.reject(new Error("rejected after the lease")));
  },
};

export default () => ({ work: ({ pipeline }) => PIPELINES[pipeline]() });
