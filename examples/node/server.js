// A web server on the loopback address that hashes the body of a POST to /hash or /hash-sync.
//
//   node server.js [--port 8000] [--cost 10] [--module crypt.sfi] [--time-limit 5]
'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { parseArgs } = require('node:util');
const { Bcrypt } = require('./bcrypt');

const MOST_BODY_BYTES = 1024;

async function bodyOf(request) {
  let body = Buffer.alloc(0);
  for await (const chunk of request) body = Buffer.concat([body, chunk]).subarray(0, MOST_BODY_BYTES);
  return new TextDecoder('utf-8', { fatal: true, ignoreBOM: true }).decode(body);
}

function statusOf(error) {
  if (error instanceof TypeError || error instanceof RangeError) return 400;
  return error.code === 'SFI_TIMEOUT' ? 503 : 500;
}

// Resolves to the server once it is listening. Port 0 is any free one.
async function serve(bcrypt, cost, port = 0) {
  const methods = { '/hash': bcrypt.hash, '/hash-sync': bcrypt.hashSync };
  const server = http.createServer(async (request, response) => {
    const method = methods[request.url];
    if (request.method !== 'POST' || !method) return response.writeHead(404).end();
    try {
      response.end(await method.call(bcrypt, await bodyOf(request), cost));
    } catch (error) {
      console.error(`${error.code ?? error.name}: ${error.message}`);
      response.writeHead(statusOf(error)).end();
    }
  });
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return server;
}

async function main() {
  const text = { type: 'string' };
  const { values } = parseArgs({ options: { port: text, cost: text, module: text, 'time-limit': text } });
  const bcrypt = new Bcrypt({ module: values.module, timeLimit: Number(values['time-limit'] ?? 5) });
  const server = await serve(bcrypt, Number(values.cost ?? 10), Number(values.port ?? 8000));
  console.log(`http://127.0.0.1:${server.address().port}`);
}

if (require.main === module) main();
module.exports = { serve };
