version: 1
tenants:
  acme:
    keys:
      - {sha256: "34eb20f0a51d93e27191200c69ae67b159798045b55504c1b4d083f5d07ddfcf"}
      - {sha256: "cd8f37ab97c64d3f0251478f054378b81401ec676d6cd604939876bd43b61f74", user: alice}
      - {sha256: "6dd0ec14b9ee7ca12d44de5a85d75001674917ebae6271fb372f2a1f335ba999", user: bob}
      - {sha256: "74d6e5fed7f9775c8c1fb29d8981fe672de88781c85703b2be44ab4159de6e14", user_header: X-OpenWebUI-User-Id}
  globex:
    keys:
      - {sha256: "963faa4de9ee4b3ba80da84e61cef03f97cda7273010793a8273c9baeaac2302"}
      - {sha256: "779e898a2a92d420194ad4d7d8e30ca05fbf39f5534b614ebd6a400b8d8177fb", user: alice}
  clinic:
    scope: user
    epoch: 1
    keys:
      - {sha256: "8810d5cabd61d64c4543a615b6be872ee4e076bb585500b14d00eeb1ba071acd"}
      - {sha256: "4c2beef45975d9af17c1f058f47d1d7bd0a2ee73ced60718aacf9cd9afb964b3", user: nurse}
  former:
    disabled: true
    keys:
      - {sha256: "0273e304e675097cc45b22a28e435f316230c80200179787a19146b07df5cca7"}
