# pragma version 0.4.3
"""
@notice The least of an EIP-3009 token, for a local chain. Anyone may mint.
"""

event Transfer:
    sender: indexed(address)
    receiver: indexed(address)
    amount: uint256

balanceOf: public(HashMap[address, uint256])
authorizationState: public(HashMap[address, HashMap[bytes32, bool]])
name: public(constant(String[9])) = "Test Coin"
version: public(constant(String[1])) = "1"

DOMAIN: constant(bytes32) = keccak256("EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)")
TRANSFER: constant(bytes32) = keccak256("TransferWithAuthorization(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)")


@external
def mint(owner: address, amount: uint256):
    self.balanceOf[owner] = amount


@external
def transferWithAuthorization(payer: address, payee: address, amount: uint256, after: uint256, before: uint256, nonce: bytes32, v: uint8, r: bytes32, s: bytes32):
    domain: bytes32 = keccak256(abi_encode(DOMAIN, keccak256(name), keccak256(version), chain.id, self))
    message: bytes32 = keccak256(abi_encode(TRANSFER, payer, payee, amount, after, before, nonce))
    assert ecrecover(keccak256(concat(b"\x19\x01", domain, message)), v, r, s) == payer, "invalid signature"
    assert after < block.timestamp and block.timestamp < before, "authorization is expired"
    assert not self.authorizationState[payer][nonce], "authorization is used"
    self.authorizationState[payer][nonce] = True
    self.balanceOf[payer] -= amount
    self.balanceOf[payee] += amount
    log Transfer(sender=payer, receiver=payee, amount=amount)
