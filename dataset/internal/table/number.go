package table

import (
	"errors"
	"math"
	"math/bits"
	"regexp"
	"strconv"
	"strings"
)

// A Notation is how a column's numbers are written.
type Notation struct {
	Mark    byte // the decimal mark, '.' or ',', or 0 if each number must show its own
	Grouped bool // the mark is certain, so the other one separates thousands
}

// Point is the notation of programs.
var Point = Notation{Mark: '.'}

var (
	errAmbiguous = errors.New("could have a decimal mark or a separator of thousands; say which the decimal mark is, with tabular.WithDecimalMark")
	errOtherMark = errors.New("has another decimal mark than the column; write all its numbers in one way, or correct tabular.WithDecimalMark")

	ambiguous = regexp.MustCompile(`^[+-]?[1-9]\d{0,2}[.,]\d{3}$`)
	withPoint = numberPattern(`\.`, ",")
	withComma = numberPattern(",", `\.`)
)

// numberPattern matches numbers that have an exponent, or one separator of thousands throughout, or neither.
func numberPattern(mark, other string) *regexp.Regexp {
	fraction := `(` + mark + `\d*)?`
	pattern := `\d*` + fraction + `([eE][+-]?\d+)?`
	for _, separator := range []string{other, "'", "’", " ", "\u00a0", "\u202f"} {
		pattern += `|[1-9]\d{0,2}(` + separator + `\d{3})+` + fraction
	}
	return regexp.MustCompile(`^[+-]?(` + pattern + `)$`)
}

// IsMissing reports whether text stands for a missing number.
func IsMissing(text string) bool {
	switch strings.ToLower(text) {
	case "", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", `\n`, "?":
		return true
	}
	return false
}

// MarkOf returns the decimal mark that text shows, or 0 if it would be a number with either. It reports whether it is a number at all.
func MarkOf(text string) (mark byte, number bool) {
	_, short := Point.short(text)
	_, decimals, pointed := strings.Cut(text, ".")
	switch {
	case short && !pointed:
		return 0, true
	case short && len(decimals) != 3:
		return '.', true
	}
	text = strings.Replace(text, "−", "-", 1)
	if !strings.ContainsAny(text, "0123456789") {
		return 0, false
	}
	point, comma := withPoint.MatchString(text), withComma.MatchString(text)
	switch {
	case point == comma:
		return 0, point
	case point:
		return '.', true
	}
	return ',', true
}

// plain returns a number as strconv reads it.
func (n Notation) plain(text string) (string, error) {
	switch strings.ToLower(text) {
	case "true":
		return "1", nil
	case "false":
		return "0", nil
	case "inf", "+inf", "-inf", "infinity", "-infinity":
		return text, nil
	}
	if IsMissing(text) {
		return "", ErrMissing
	}
	text = strings.Replace(text, "−", "-", 1)
	mark, number := MarkOf(text)
	switch {
	case !number:
		return "", errNotNumber
	case mark != 0 && n.Mark != 0 && mark != n.Mark:
		return "", errOtherMark
	case ambiguous.MatchString(text) && !n.Grouped && strings.IndexByte(text, n.Mark) < 0:
		return "", errAmbiguous
	case mark == 0:
		mark = n.Mark
	}
	return strings.Map(func(r rune) rune {
		switch {
		case r == rune(mark):
			return '.'
		case strings.ContainsRune("0123456789+-eE", r):
			return r
		}
		return -1
	}, text), nil
}

// simple reports whether text has only digits, signs, exponents and the mark. It then needs no more checks than strconv makes.
func (n Notation) simple(text string) bool {
	for i := range len(text) {
		c := text[i]
		if c-'0' > 9 && c != n.Mark && c != '-' && c != '+' && c|0x20 != 'e' {
			return false
		}
	}
	return true
}

func (n Notation) float(text string) (float64, error) {
	x, ok := n.short(text)
	if ok {
		return x, nil
	}
	switch {
	case text == "":
		return 0, ErrMissing
	case !n.simple(text):
		var err error
		text, err = n.plain(text)
		if err != nil {
			return 0, err
		}
	case n.Mark == ',':
		text = strings.Replace(text, ",", ".", 1)
	}
	x, err := strconv.ParseFloat(text, 64)
	if err == nil {
		return x, nil
	}
	if errors.Is(err, strconv.ErrRange) {
		return 0, ErrRange
	}
	return 0, errNotNumber
}

var powersOfTen = [...]uint64{1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18}

// short reads the commonest numbers, which have no exponent and fewer than 20 characters.
func (n Notation) short(text string) (x float64, ok bool) {
	if text == "" {
		return 0, false
	}
	negative := 0
	if text[0] == '-' {
		negative = 1
	}
	text = text[negative:]
	if text == "" || len(text) > len(powersOfTen) {
		return 0, false
	}
	digits, end := appendDigits(0, text)
	decimals := 0
	if end < len(text) {
		if text[end] != n.Mark || n.Mark == 0 {
			return 0, false
		}
		fraction := text[end+1:]
		digits, decimals = appendDigits(digits, fraction)
		if decimals == 0 || decimals < len(fraction) {
			return 0, false
		}
	}
	x = quotient(digits, powersOfTen[decimals])
	return math.Float64frombits(math.Float64bits(x) | uint64(negative)<<63), true
}

// appendDigits continues a number with the digits at the start of text, and returns how many there are.
func appendDigits(number uint64, text string) (_ uint64, count int) {
	for count < len(text) && text[count]-'0' <= 9 {
		number = 10*number + uint64(text[count]-'0')
		count++
	}
	return number, count
}

// quotient returns the float that is nearest to a number divided by a power of ten.
func quotient(number, power uint64) float64 {
	if number <= 1<<53 { // both are exact as floats
		return float64(int64(number)) / float64(int64(power))
	}
	// The integer quotient has 62 or 63 bits. Its last one stands for any remainder, so it rounds as the true quotient does.
	up, down := bits.LeadingZeros64(number), bits.LeadingZeros64(power)
	number <<= up
	q, remainder := bits.Div64(number>>2, number<<62, power<<down)
	return math.Ldexp(float64(int64(q|min(remainder, 1))), down-up-62)
}

func (n Notation) integer(text string) (value int64, large bool, err error) {
	digits, count := appendDigits(0, text)
	if count == len(text) && count > 0 && count < len(powersOfTen) {
		return int64(digits), false, nil
	}
	value, err = strconv.ParseInt(text, 10, 64)
	if err == nil {
		return value, false, nil
	}
	text, err = n.plain(text)
	if err != nil {
		return 0, false, err
	}
	text = Point.withoutZeroFraction(text)
	if strings.ContainsAny(text, ".eEiI") {
		x, err := Point.float(text)
		if err != nil {
			return 0, false, err
		}
		return whole(x)
	}
	value, err = strconv.ParseInt(text, 10, 64)
	if err == nil {
		return value, false, nil
	}
	unsigned, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return 0, false, ErrRange
	}
	return int64(unsigned), true, nil
}

func (n Notation) key(text string) string {
	switch text {
	case "True", "TRUE":
		return "true"
	case "False", "FALSE":
		return "false"
	}
	if len(text) < 3 || text[0]-'0' > 9 && text[0] != '-' {
		return text
	}
	if n.Mark == 0 && strings.ContainsAny(text, ".,") {
		n.Mark, _ = MarkOf(text)
	}
	if n.Mark == ',' && strings.Count(text, ",") == 1 && n.simple(text) {
		text, n = strings.Replace(text, ",", ".", 1), Point
	}
	if n.Mark != '.' {
		return text
	}
	return n.withoutZeroFraction(text)
}

// withoutZeroFraction turns "42.0" into "42". That is how pandas writes the integers of a column in which some are missing.
func (n Notation) withoutZeroFraction(text string) string {
	integer, fraction, _ := strings.Cut(text, ".")
	if integer == "" || fraction == "" || strings.Trim(fraction, "0") != "" || !n.simple(integer) {
		return text
	}
	return integer
}
