// Preloaded into a controller. Blocks its replay thread permanently once that has written its first checkpoint.
import { CheckpointStore } from "../../../dist/src/storage/checkpoints/store.js";

const { beginSave } = CheckpointStore.prototype;

CheckpointStore.prototype.beginSave = function (...args) {
  if (!this.path.endsWith(".refill")) return beginSave.apply(this, args);
  this.save(...args);
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0);
};
