// Certificates and credentials files, generated for each test.
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { nkeys } from "@nats-io/transport-node";
import { createTempDir } from "../../support/temp-dir.ts";

/** A self-signed certificate that the broker and its clients both present and trust. */
export function createCertificate() {
  const dir = createTempDir();
  const [certFile, keyFile] = [join(dir, "cert.pem"), join(dir, "key.pem")];
  const request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext";
  const names = "subjectAltName=DNS:localhost,IP:127.0.0.1";
  execFileSync("openssl", [...request.split(" "), names, "-keyout", keyFile, "-out", certFile], { stdio: "ignore" });
  return {
    tls: { caFile: certFile, certFile, keyFile },
    env: { LEASEHOLD_NATS_CA: certFile, LEASEHOLD_NATS_CERT: certFile, LEASEHOLD_NATS_KEY: keyFile },
    settings: `tls { cert_file: "${certFile}", key_file: "${keyFile}", ca_file: "${certFile}", verify: true }\n`,
  };
}

function signJwt(issuer: any, subject: any, nats: object) {
  const claims = {
    jti: "1",
    iat: 1,
    iss: issuer.getPublicKey(),
    sub: subject.getPublicKey(),
    nats: { ...nats, version: 2 },
  };
  const signed = [{ typ: "JWT", alg: "ed25519-nkey" }, claims]
    .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
    .join(".");
  return `${signed}.${Buffer.from(issuer.sign(Buffer.from(signed))).toString("base64url")}`;
}

/** A user's `.creds` file as `nsc` writes it, and the settings of a broker that trusts its operator. */
export function createCredentialsFile() {
  const [operator, account, user] = [nkeys.createOperator(), nkeys.createAccount(), nkeys.createUser()];
  const limits = { subs: -1, data: -1, payload: -1 };
  const text = `-----BEGIN NATS USER JWT-----
${signJwt(account, user, { type: "user", ...limits })}
------END NATS USER JWT------

-----BEGIN USER NKEY SEED-----
${Buffer.from(user.getSeed()).toString()}
------END USER NKEY SEED------
`;
  const credsFile = join(createTempDir(), "user.creds");
  writeFileSync(credsFile, text);
  const settings = `operator: "${signJwt(operator, operator, { type: "operator" })}"
resolver: MEMORY
resolver_preload { ${account.getPublicKey()}: "${signJwt(operator, account, { type: "account", limits: { ...limits, conn: -1 } })}" }
`;
  return { credsFile, text, settings };
}
