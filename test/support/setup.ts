// Runs before each test file. Any other module is evaluated once for all of a worker's files, so it cannot register hooks.
import { afterAll } from "vitest";
import { runFileTeardowns } from "./file-scope.ts";

afterAll(runFileTeardowns);
