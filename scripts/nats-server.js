// Gets a nats-server from the system's own packages, without root.
import { TOOLS_DIRECTORY, unpackDebianPackage } from "./debian-package.js";
import { runCommand, logMessage, tryRunCommand } from "./shell.js";

export async function ensureNatsServer() {
  const { getBrokerSearchPath, INSTALL_HINT } = await import("../dist/src/cli/broker/program.js");
  const isInstalled = () => tryRunCommand("nats-server", ["--version"], { env: { PATH: getBrokerSearchPath() } });
  if (isInstalled()) return;
  try {
    if (tryRunCommand("apt-get", ["--version"])) {
      logMessage(`unpacking the system's nats-server package into ${TOOLS_DIRECTORY}`);
      unpackDebianPackage("nats-server", "nats-server");
    } else if (tryRunCommand("brew", ["--version"])) {
      logMessage("installing nats-server with Homebrew");
      runCommand("brew", ["install", "nats-server"]);
    }
  } catch (error) {
    logMessage(error.message);
  }
  if (!isInstalled()) throw new Error(`nats-server was not found; ${INSTALL_HINT}, and try again`);
}
