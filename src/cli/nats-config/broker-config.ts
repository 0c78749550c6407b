// Formats users as the `accounts` block of a nats-server configuration. Ids appear only in quoted, encoded subjects.
import { basename } from "node:path";
import type { KeyedUser } from "./key-files.ts";

const ACCOUNT = "LEASEHOLD";

const quoteConfigValue = (value: string | readonly string[]): string => JSON.stringify(value).replaceAll('","', '", "');
const getAccountName = ({ name }: KeyedUser): string => `SUBSCRIBER:${name!.replace("/", ":")}`;

function formatBlock(opening: string, lines: readonly string[]): string[] {
  return [opening, ...lines.map((line) => `  ${line}`), opening.endsWith("[") ? "]" : "}"];
}

function formatUser({ keyFile, publicKey, publish, subscribe }: KeyedUser): string[] {
  return formatBlock("{", [
    `# ${basename(keyFile)}`,
    `nkey: ${quoteConfigValue(publicKey)}`,
    ...formatBlock("permissions {", [
      `publish: ${quoteConfigValue(publish)}`,
      `subscribe: ${quoteConfigValue(subscribe)}`,
    ]),
  ]);
}

/** A subject may be exported only once, so each export lists all accounts that import it. */
function formatExports(subscribers: readonly KeyedUser[]): string[] {
  const importers = new Map<string, string[]>();
  for (const subscriber of subscribers) {
    const { stream, services } = subscriber.imports!;
    const exports = [
      `stream: ${quoteConfigValue(stream)}`,
      // One pull request has many responses.
      ...services.map(({ subject }) => `service: ${quoteConfigValue(subject)}, response_type: stream`),
    ];
    for (const exported of exports) importers.getOrInsert(exported, []).push(getAccountName(subscriber));
  }
  return [...importers].map(([exported, accounts]) => `{ ${exported}, accounts: ${quoteConfigValue(accounts)} }`);
}

function formatSubscriberAccount(subscriber: KeyedUser): string[] {
  const { stream, services } = subscriber.imports!;
  const formatSource = (subject: string): string => `{ account: ${ACCOUNT}, subject: ${quoteConfigValue(subject)} }`;
  return formatBlock(`${quoteConfigValue(getAccountName(subscriber))} {`, [
    ...formatBlock("users: [", formatUser(subscriber)),
    ...formatBlock("imports: [", [
      `{ stream: ${formatSource(stream)} }`,
      ...services.map(({ subject, alias }) => `{ service: ${formatSource(subject)}, to: ${quoteConfigValue(alias)} }`),
    ]),
  ]);
}

export function formatBrokerConfig(users: readonly KeyedUser[]): string {
  const subscribers = users.filter((user) => user.imports !== undefined);
  const mainUsers = users.filter((user) => user.imports === undefined);
  const lines = formatBlock("accounts {", [
    ...formatBlock(`${ACCOUNT} {`, [
      "jetstream: enabled",
      ...formatBlock("users: [", mainUsers.flatMap(formatUser)),
      ...(subscribers.length === 0 ? [] : formatBlock("exports: [", formatExports(subscribers))),
    ]),
    ...subscribers.flatMap(formatSubscriberAccount),
  ]);
  return `# Printed by \`leasehold nats-config\`. It holds public keys only.\n${lines.join("\n")}\n`;
}
