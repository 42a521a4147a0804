// Hashes passwords with a bcrypt that is not trusted.
'use strict';

const { randomInt, timingSafeEqual } = require('node:crypto');
const path = require('node:path');

const DIGITS = './ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789';
// A hash is a setting, which is the version, the cost and the salt, and then a digest.
const HASH = /^(\$2[aby]\$\d\d\$[./A-Za-z0-9]{22})[./A-Za-z0-9]{31}$/;
const MOST_PASSWORD_BYTES = 72;

// The salt is made here, so that the library cannot choose a weak one.
function newSetting(cost) {
  if (!Number.isInteger(cost) || cost < 4 || cost > 31) throw new RangeError('the cost must be from 4 to 31');
  // Its 128 bits leave only two for the last digit.
  const salt = Array.from({ length: 21 }, () => DIGITS[randomInt(64)]).join('') + DIGITS[16 * randomInt(4)];
  return `$2b$${String(cost).padStart(2, '0')}$${salt}`;
}

// The library never sees a stored digest, so it cannot hand that back to fake a match.
function settingOf(hash) {
  const found = HASH.exec(hash);
  if (!found) throw new TypeError('that is not a bcrypt hash');
  return found[1];
}

// bcrypt would ignore the rest.
function checkedPassword(password) {
  if (Buffer.byteLength(password) <= MOST_PASSWORD_BYTES) return password;
  throw new RangeError(`a password can have at most ${MOST_PASSWORD_BYTES} bytes`);
}

function checkedHash(answer, setting) {
  if (HASH.exec(answer)?.[1] === setting) return answer;
  throw Object.assign(new Error('the library gave no hash for that setting'), { code: 'BAD_HASH' });
}

const areEqual = (a, b) => timingSafeEqual(Buffer.from(a), Buffer.from(b));

class Bcrypt {
  #addon;
  #hasher;

  // `timeLimit` is in seconds, for each hash.
  constructor({ module = path.join(__dirname, 'crypt.sfi'), timeLimit = 5, addon = './sandboxed.node' } = {}) {
    this.#addon = require(addon);
    this.#hasher = this.#addon.open(module, timeLimit);
  }

  #cryptSync(password, setting) {
    return checkedHash(this.#addon.cryptSync(this.#hasher, checkedPassword(password), setting), setting);
  }

  async #crypt(password, setting) {
    return checkedHash(await this.#addon.crypt(this.#hasher, checkedPassword(password), setting), setting);
  }

  hashSync(password, cost = 10) {
    return this.#cryptSync(password, newSetting(cost));
  }

  async hash(password, cost = 10) {
    return this.#crypt(password, newSetting(cost));
  }

  compareSync(password, hash) {
    return areEqual(this.#cryptSync(password, settingOf(hash)), hash);
  }

  async compare(password, hash) {
    return areEqual(await this.#crypt(password, settingOf(hash)), hash);
  }
}

module.exports = { Bcrypt };
