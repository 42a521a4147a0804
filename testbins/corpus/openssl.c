// Known answers from FIPS 180 and 202, the GCM specification and RFC 6979; the rest must agree
// with native. Long messages reach the wide assembly paths, whose tables are in .text.
// @link: -lcrypto
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/ec.h>
#include <openssl/evp.h>
#include <openssl/rsa.h>

#include "samples.h"

extern unsigned OPENSSL_ia32cap_P[4];
static unsigned char *text, sealed[TEXT_SIZE], opened[TEXT_SIZE];

static void hash(const EVP_MD *kind, const char *of_abc) {
    unsigned char sum[64];
    unsigned size;
    CHECK(EVP_Digest("abc", 3, sum, &size, kind, NULL));
    CHECK_HEX(sum, of_abc);
    CHECK(EVP_Digest(text, TEXT_SIZE, sum, &size, kind, NULL));
    SHOW_TEXT(hex(sum, size));
}

static void seal(const EVP_CIPHER *kind, const unsigned char *key, const unsigned char *message, int size, unsigned char *tag) {
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    int done;
    CHECK(EVP_EncryptInit(cipher, kind, key, key) && EVP_EncryptUpdate(cipher, sealed, &done, message, size));
    CHECK(EVP_EncryptFinal(cipher, sealed + done, &done) && EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, 16, tag));
    CHECK(EVP_DecryptInit(cipher, kind, key, key) && EVP_DecryptUpdate(cipher, opened, &done, sealed, size));
    CHECK(EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, 16, tag) && EVP_DecryptFinal(cipher, opened + done, &done));
    CHECK(memcmp(message, opened, size) == 0);
    EVP_CIPHER_CTX_free(cipher);
}

static void ciphers(void) {
    unsigned char zeros[32] = {0}, tag[16];
    seal(EVP_aes_128_gcm(), zeros, zeros, 16, tag);
    CHECK_HEX(sealed, "0388dace60b6a392f328c2b971b2fe78");
    CHECK_HEX(tag, "ab6e47d42cec13bdf53a67b21257bddf");
    // RFC 8439's second key stream block for a zero key and nonce.
    seal(EVP_chacha20_poly1305(), zeros, zeros, 16, tag);
    CHECK_HEX(sealed, "9f07e7be5551387a98ba977c732d080d");
    for (int size = 1; size < TEXT_SIZE; size = size * 3 + 1) {
        seal(EVP_aes_256_gcm(), text, text, size, tag);
        SHOW_TEXT(hex(tag, 16));
        seal(EVP_chacha20_poly1305(), text, text, size, tag);
        SHOW_TEXT(hex(tag, 16));
    }
}

static void p256(void) {
    EC_KEY *key = EC_KEY_new_by_curve_name(NID_X9_62_prime256v1);
    const EC_GROUP *curve = EC_KEY_get0_group(key);
    EC_POINT *point = EC_POINT_new(curve);
    BIGNUM *secret = NULL;
    unsigned char bytes[80];
    BN_hex2bn(&secret, "C9AFA9D845BA75166B5C215767B1D6934E50C3DB36E89B127B8A622B120F6721");
    CHECK(EC_POINT_mul(curve, point, secret, NULL, NULL, NULL));
    CHECK(EC_POINT_point2oct(curve, point, POINT_CONVERSION_COMPRESSED, bytes, sizeof bytes, NULL) == 33);
    CHECK_HEX(bytes, "0360fed4ba255a9d31c961eb74c6356d68c049b8923b61fa6ce669622e60f29fb6");

    unsigned size;
    CHECK(EC_KEY_set_private_key(key, secret) && EC_KEY_set_public_key(key, point));
    CHECK(ECDSA_sign(0, text, 32, bytes, &size, key));
    CHECK(ECDSA_verify(0, text, 32, bytes, size, key) == 1 && ECDSA_verify(0, text + 1, 32, bytes, size, key) == 0);
}

static BIGNUM *prime_near(const unsigned char *bytes, BN_CTX *scratch) {
    BIGNUM *number = BN_bin2bn(bytes, 128, NULL);
    BN_set_bit(number, 1023), BN_set_bit(number, 1022), BN_set_bit(number, 0);
    while (BN_is_prime_fasttest_ex(number, 1, scratch, 1, NULL) != 1) BN_add_word(number, 2);
    return number;
}

static void rsa(void) {
    BN_CTX *scratch = BN_CTX_new();
    BIGNUM *p = prime_near(text, scratch), *q = prime_near(text + 500, scratch), *n = BN_new(), *e = BN_new();
    BIGNUM *p1 = BN_new(), *q1 = BN_new(), *totient = BN_new();
    BN_set_word(e, 65537), BN_mul(n, p, q, scratch);
    BN_sub(p1, p, BN_value_one()), BN_sub(q1, q, BN_value_one()), BN_mul(totient, p1, q1, scratch);
    RSA *key = RSA_new();
    CHECK(RSA_set0_key(key, n, e, BN_mod_inverse(NULL, e, totient, scratch)) && RSA_set0_factors(key, p, q));
    CHECK(RSA_set0_crt_params(key, BN_mod_inverse(NULL, e, p1, scratch), BN_mod_inverse(NULL, e, q1, scratch),
                              BN_mod_inverse(NULL, q, p, scratch)));
    unsigned char signature[256];
    unsigned size;
    CHECK(RSA_sign(NID_sha256, text, 32, signature, &size, key) && RSA_verify(NID_sha256, text, 32, signature, size, key));
    SHOW_TEXT(hex(signature, size));
}

int main(void) {
    CHECK(OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, NULL));
    text = sample_text();
    hash(EVP_sha256(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    hash(EVP_sha512(), "ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a");
    hash(EVP_sha3_256(), "3a985da74fe225b2045c172d6bd390bd855f086e3e9d525b46bfe24511431532");
    ciphers();
    p256();
    rsa();
#ifndef SHARED
    // PCLMUL, SSSE3, AES and AVX; then AVX2, BMI2, AVX-512, ADX and SHA.
    SHOW(OPENSSL_ia32cap_P[1] & 0x12000202);
    SHOW(OPENSSL_ia32cap_P[2] & 0x20090120);
#endif
}
