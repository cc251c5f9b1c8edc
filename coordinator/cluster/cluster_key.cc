#include "coordinator/cluster/cluster_key.h"

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <array>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/strings/ascii.h"
#include "common/files/errors.h"
#include "common/files/small_file.h"

namespace yoke {
namespace {

constexpr int64_t kMostKeyFileBytes = 65536;
constexpr size_t kLeastSecretBytes = 16;

template <typename T, auto kFree>
using Owned = std::unique_ptr<T, decltype([](T* pointer) { kFree(pointer); })>;
using KeyPair = Owned<EVP_PKEY, EVP_PKEY_free>;
using Certificate = Owned<X509, X509_free>;

const unsigned char* Bytes(const char* text) {
  return reinterpret_cast<const unsigned char*>(text);
}

// Whoever connects gets the certificate, and can try guesses against it. scrypt makes each one
// slow.
KeyPair DeriveKeyPair(std::string_view secret) {
  constexpr char kSalt[] = "Yoke cluster key, version 1";
  constexpr uint64_t kCost = 1 << 14;
  constexpr uint64_t kBlockSize = 8;
  std::array<unsigned char, 32> seed{};
  if (EVP_PBE_scrypt(secret.data(), secret.size(), Bytes(kSalt), sizeof(kSalt) - 1, kCost,
                     kBlockSize, /*p=*/1, /*maxmem=*/0, seed.data(), seed.size()) != 1) {
    return nullptr;
  }
  return KeyPair(EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size()));
}

// Ed25519 signs deterministically, so all hosts get the same bytes. Their clocks do not matter.
bool SelfSign(X509* certificate, EVP_PKEY* key) {
  X509_NAME* name = X509_get_subject_name(certificate);
  return X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, Bytes(kClusterTlsName), -1, -1, 0) &&
         X509_set_issuer_name(certificate, name) &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) &&
         ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") &&
         ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") &&
         X509_set_pubkey(certificate, key) && X509_sign(certificate, key, nullptr) > 0;
}

std::string TakeText(BIO* memory) {
  std::string text(BIO_ctrl_pending(memory), '\0');
  BIO_read(memory, text.data(), static_cast<int>(text.size()));
  return text;
}

std::optional<ClusterKey> Derive(std::string_view secret) {
  const KeyPair pair = DeriveKeyPair(secret);
  const Certificate certificate(X509_new());
  const Owned<BIO, BIO_free> pem(BIO_new(BIO_s_mem()));
  if (!pair || !certificate || !pem || !SelfSign(certificate.get(), pair.get()) ||
      !PEM_write_bio_X509(pem.get(), certificate.get())) {
    return std::nullopt;
  }
  ClusterKey key{.certificate = TakeText(pem.get())};
  if (!PEM_write_bio_PrivateKey(pem.get(), pair.get(), nullptr, nullptr, 0, nullptr, nullptr)) {
    return std::nullopt;
  }
  key.private_key = TakeText(pem.get());
  return key;
}

}  // namespace

absl::StatusOr<ClusterKey> ReadClusterKey(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path, kMostKeyFileBytes));
  const std::string secret(absl::StripAsciiWhitespace(text));
  if (secret.size() < kLeastSecretBytes) {
    return InFile(path, Invalid("a cluster key needs at least %d bytes, but this one has %d; "
                                "`openssl rand -hex 32` makes a good one",
                                kLeastSecretBytes, secret.size()));
  }
  if (std::optional<ClusterKey> key = Derive(secret)) return *std::move(key);
  return absl::InternalError("OpenSSL cannot derive an Ed25519 certificate from the cluster key");
}

}  // namespace yoke
