// The progress of maintenance as text, for the command line and the dashboard.
import type { MaintenanceProgress } from "./results.ts";

const PHASE_LABELS: Record<MaintenanceProgress["phase"], string> = {
  waiting: "waiting for other maintenance",
  snapshot: "writing a snapshot",
  trim: "deleting history",
  redact: "removing content",
  replicas: "updating the relay and the other controllers",
  purge: "purging the ledger's files",
};

export function formatMaintenanceProgress({ phase, fraction }: MaintenanceProgress): string {
  return fraction > 0 ? `${PHASE_LABELS[phase]}: ${Math.floor(fraction * 100)}%` : PHASE_LABELS[phase];
}
