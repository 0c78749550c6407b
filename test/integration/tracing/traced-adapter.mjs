// A module that starts the SDK with the OTLP exporter, which reads its address from the environment.
import { get } from "node:http";
import { context, createContextKey, trace } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, SimpleSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";

const SUPPRESS_TRACING_KEY = createContextKey("OpenTelemetry SDK Context Key SUPPRESS_TRACING");

export default ({ processor }) => {
  const options = {
    exporter: new OTLPTraceExporter({ concurrencyLimit: 100 }),
    maxExportBatchSize: 16,
    scheduledDelayMillis: 600_000,
  };
  const spanProcessor = processor === "simple" ? new SimpleSpanProcessor(options) : new BatchSpanProcessor(options);
  trace.setGlobalTracerProvider(new TracerProvider({ spanProcessors: [spanProcessor] }));
  context.setGlobalContextManager(new AsyncLocalStorageContextManager());
  return {
    async work({ pipeline, input, progress }) {
      if (pipeline === "spans") {
        for (let index = 0; index < input; index += 1) trace.getTracer("user").startSpan("query").end();
      } else if (pipeline === "untraced-request") {
        context.with(context.active().setValue(SUPPRESS_TRACING_KEY, true), () => get(input).on("error", () => {}));
      } else if (pipeline === "hang") {
        progress("started");
        await new Promise(() => {});
      }
      return process.pid;
    },
  };
};
