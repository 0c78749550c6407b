import type { FastifyInstance, FastifyRequest } from "fastify";
import { z } from "zod";
import { LeaseholdError } from "../../protocol/errors.ts";
import { id } from "../../protocol/fields.ts";
import { toJsonSchema } from "../../protocol/json-schema.ts";
import { tokenQuery } from "../../protocol/tokens.ts";
import type { AccessStream } from "../../storage/tokens/access-stream.ts";
import { LedgerTokenManager } from "../tokens/ledger-token-manager.ts";
import { FULL_ACCESS } from "../tokens/signer.ts";
import type { TokenSigner } from "../tokens/signer.ts";
import { parseBody } from "./body.ts";
import { parseQueryFields } from "./input.ts";
import { parseWithSchema } from "../../protocol/requests.ts";

const actorField = z.looseObject({ actor: id.optional() });

export function addTokenRoutes(parent: FastifyInstance, stream: AccessStream, signer: TokenSigner): void {
  const createManager = (actorName?: string): LedgerTokenManager =>
    new LedgerTokenManager(stream, () => signer, { subject: "http", name: actorName });
  const handlePost = (method: "issue" | "revoke") => (request: FastifyRequest) => {
    const { actor, ...fields } = parseWithSchema(actorField, parseBody(request));
    return createManager(actor)[method](fields);
  };

  void parent.register(async (scope) => {
    scope.addHook("onRequest", async ({ access }) => {
      // Otherwise a sign-in, which expires, could issue a token that does not.
      if (access !== FULL_ACCESS) {
        throw new LeaseholdError("forbidden", "only the operators' own token can issue, list and revoke tokens");
      }
    });
    scope.get("/v1/tokens", ({ url }) => createManager().list(parseQueryFields(url, toJsonSchema(tokenQuery))));
    scope.post("/v1/tokens", handlePost("issue"));
    scope.post("/v1/tokens/revoke", handlePost("revoke"));
  });
}
