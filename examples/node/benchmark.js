// Times the web server with bcrypt in a domain and unprotected.
//
//   node benchmark.js [--rounds 41] [--costs 4,10]
'use strict';

const { once } = require('node:events');
const http = require('node:http');
const { text } = require('node:stream/consumers');
const { parseArgs } = require('node:util');
const { Bcrypt } = require('./bcrypt');
const { serve } = require('./server');

const ADDONS = ['./unprotected.node', './sandboxed.node'];
const ROUTES = { '/hash-sync': 'synchronously', '/hash': 'on the worker pool' };
const CLIENTS = 4;
const PASSWORD = 'correct horse battery staple';
const agent = new http.Agent({ keepAlive: true });

async function post(server, path) {
  const request = http.request({ host: '127.0.0.1', port: server.address().port, method: 'POST', path, agent });
  const [response] = await once(request.end(PASSWORD), 'response');
  if (response.statusCode !== 200) throw new Error(`${path} gave ${response.statusCode}`);
  return text(response);
}

// Microseconds for each request: elapsed, and of processor time in all threads.
async function turn(server, path, requestsEach) {
  const [start, usage] = [performance.now(), process.cpuUsage()];
  const client = async () => {
    for (let count = 0; count < requestsEach; count++) await post(server, path);
  };
  await Promise.all(Array.from({ length: CLIENTS }, client));
  const { user, system } = process.cpuUsage(usage);
  const requests = CLIENTS * requestsEach;
  return { elapsed: ((performance.now() - start) * 1000) / requests, processor: (user + system) / requests };
}

const median = (numbers) => numbers.sort((a, b) => a - b)[numbers.length >> 1];
const percent = (share) => `${(100 * share).toFixed(1)}%`;

// The two sides take turns, and turns to go first. The first round warms up.
async function row(servers, cost, path, rounds) {
  const requestsEach = 2 ** Math.max(0, 9 - cost);
  const results = [];
  for (let round = 0; round <= rounds; round++) {
    const pair = [];
    for (const side of round % 2 ? [0, 1] : [1, 0]) pair[side] = await turn(servers[side], path, requestsEach);
    if (round) results.push(pair);
  }
  const rate = (side) => (1e6 / median(results.map((pair) => pair[side].elapsed))).toFixed(1);
  const loss = (key) => percent(median(results.map(([plain, domain]) => 1 - plain[key] / domain[key])));
  return `| ${cost}, ${ROUTES[path]} | ${rate(0)} | ${rate(1)} | ${loss('elapsed')} | ${loss('processor')} |`;
}

async function main() {
  const { values } = parseArgs({ options: { rounds: { type: 'string' }, costs: { type: 'string' } } });
  const sides = ADDONS.map((addon) => new Bcrypt({ addon, timeLimit: 60 }));
  console.log('| cost | unprotected, requests/s | in a domain | throughput lost | by processor time |');
  console.log('|---|---|---|---|---|');
  for (const cost of (values.costs ?? '4,10').split(',').map(Number)) {
    const servers = await Promise.all(sides.map((bcrypt) => serve(bcrypt, cost)));
    // Otherwise one might close an idle connection just as its next turn starts.
    servers.forEach((server) => (server.keepAliveTimeout = 0));
    for (const path of Object.keys(ROUTES)) {
      if (!sides[0].compareSync(PASSWORD, await post(servers[1], path))) throw new Error('the answers differ');
      console.log(await row(servers, cost, path, Number(values.rounds ?? 41)));
    }
    servers.forEach((server) => server.close());
  }
  agent.destroy();
}

main();
