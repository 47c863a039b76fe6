// Calls reyn with the official client, and prints what it saw as JSON.
// Usage: client.mjs legacy|auto URL (with TOKEN set), or client.mjs legacy|auto COMMAND ARGS...
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [mode, target, ...args] = process.argv.slice(2);
const transport = target.startsWith("http:")
  ? new StreamableHTTPClientTransport(new URL(target), {
      requestInit: { headers: { Authorization: `Bearer ${process.env.TOKEN}` } },
    })
  : new StdioClientTransport({ command: target, args });

const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode } });
const errors = [];
client.onerror = (error) => errors.push(String(error));
await client.connect(transport);

const progress = [];
const { tools } = await client.listTools();
const agents = await client.callTool({ name: "list_agents", arguments: {} });
const answer = await client.callTool(
  { name: "send_to_agent", arguments: { agent_name: "lead", message: "compare them" } },
  { onprogress: ({ message }) => progress.push(message) },
);
console.log(
  JSON.stringify({
    protocol: client.getNegotiatedProtocolVersion(),
    tools: tools.map(({ name }) => name),
    agents: JSON.parse(agents.content[0].text),
    answer: answer.structuredContent,
    progress,
    errors,
  }),
);
await client.close();
