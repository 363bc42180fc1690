"""The codes and signs that may stand beside an amount."""

# Other letters may change the amount, as in `5 MIO` and `5 DEB`, so they are not taken for a code.
_CODES = (
    "AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP "
    "BYN BZD CAD CDF CHF CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP "
    "GEL GHS GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS "
    "KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR "
    "MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF "
    "SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SVC SYP SZL THB TJS TMT TND TOP TRY TTD TWD "
    "TZS UAH UGX USD UYU UZS VES VND VUV WST XAF XCD XCG XOF XPF YER ZAR ZMW ZWG BTC CNH ETH RMB"
)
UNIT = rf"[A-Z]{{0,2}}\$|[€£¥￥₹₩₽₺₪₫฿元円]|\b(?:{'|'.join(_CODES.split())})\b"
_DOLLARS = "USD CAD AUD NZD SGD HKD TWD MXN ARS CLP COP"
CURRENCIES = {
    sign: codes.split()
    for sign, codes in {
        "$": _DOLLARS, "US$": "USD", "C$": "CAD", "CA$": "CAD", "A$": "AUD", "AU$": "AUD",
        "NZ$": "NZD", "S$": "SGD", "HK$": "HKD", "NT$": "TWD", "MX$": "MXN", "R$": "BRL",
        "€": "EUR", "£": "GBP", "¥": "JPY CNY RMB", "元": "CNY RMB", "円": "JPY", "₹": "INR",
        "₩": "KRW", "₽": "RUB", "₺": "TRY", "₪": "ILS", "₫": "VND", "฿": "THB",
    }.items()
}  # fmt: skip
