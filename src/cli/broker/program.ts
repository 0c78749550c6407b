// The search path for the `nats-server` executable. The setup script uses it too.
import { delimiter } from "node:path";
import { fileURLToPath } from "node:url";

export const INSTALL_HINT =
  "install it with `apt install nats-server` or `brew install nats-server`, or put the one from https://nats.io/download on your PATH";

/**
 * Debian installs it in /usr/sbin, which is not on a regular user's PATH. The setup script installs it in `.tools/bin`.
 */
export function getBrokerSearchPath(): string {
  const tools = ["../../../.tools/bin", "../../../../.tools/bin"].map((path) =>
    fileURLToPath(new URL(path, import.meta.url)),
  );
  return [process.env.PATH, "/usr/sbin", ...tools].join(delimiter);
}
