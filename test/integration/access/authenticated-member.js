// A member that connects with the NATS client's `authenticator` option, which is a function.
import { startMember } from "leasehold/member";
import { nkeyAuthenticator } from "@nats-io/transport-node";
import module from "./blocking-work.mjs";

const sign = nkeyAuthenticator(Buffer.from(process.env.SEED));
const authenticator = process.argv[2] === "asynchronous" ? async (nonce) => sign(nonce) : sign;
await startMember({ pool: "etl", authenticator, ...module });
